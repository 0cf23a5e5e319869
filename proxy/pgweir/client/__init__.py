"""Accepting clients, their login, and their side of the relay."""
