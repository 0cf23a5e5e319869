"""The protocol state of a server connection: unanswered requests, prepared statements, recent requests. No I/O."""
