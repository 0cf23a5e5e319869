"""Learning from a database's catalog which stored objects can leave session state."""
