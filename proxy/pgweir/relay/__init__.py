"""The scanners that pass messages between a client and a server connection. No I/O."""
