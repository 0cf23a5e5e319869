"""Authentication exchanges and rules. No I/O."""
