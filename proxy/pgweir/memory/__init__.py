"""Counting the memory that is held for clients. No I/O."""
