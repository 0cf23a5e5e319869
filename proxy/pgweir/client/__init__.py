"""The client's side of the relay: its states, preparing and releasing a server connection, and timeouts."""
