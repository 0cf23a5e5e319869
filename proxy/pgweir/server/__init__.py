"""Connecting to PostgreSQL, and its side of the relay."""
