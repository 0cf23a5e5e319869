"""Whether a transaction may run on a standby, and its retry on the primary. No I/O."""
