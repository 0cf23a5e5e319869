"""Checking a configuration against its servers, and advising on sizes."""
