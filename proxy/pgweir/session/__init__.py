"""Session state: what a client may have changed, and how it is read back. No I/O."""
