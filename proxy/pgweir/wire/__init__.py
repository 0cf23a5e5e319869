"""PostgreSQL's message formats and framing. No I/O."""
