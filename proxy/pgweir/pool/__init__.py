"""One pool's policy, without I/O. It knows nothing of PostgreSQL, and is given its clock and randomness."""
