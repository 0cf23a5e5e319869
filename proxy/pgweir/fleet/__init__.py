"""One cap on the server connections of many instances, which meet in PostgreSQL."""
