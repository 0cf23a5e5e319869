"""Sockets and TLS behind a small interface, and calls and shared memory between processes."""
