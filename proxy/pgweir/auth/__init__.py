"""Authentication exchanges. No I/O."""
