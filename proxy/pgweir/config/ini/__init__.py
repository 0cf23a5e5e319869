"""PgBouncer's configuration file, translated into the settings model."""
