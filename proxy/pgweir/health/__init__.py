"""Probes of a primary and its standbys. They run once for the instance, which tells its workers the results."""
