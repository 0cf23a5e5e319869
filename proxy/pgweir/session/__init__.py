"""What pgweir knows of each client and server connection. No I/O."""
