"""Pool policy. It knows nothing of PostgreSQL, and is handed its clock and randomness."""
