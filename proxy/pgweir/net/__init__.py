"""Sockets, behind a small interface."""
