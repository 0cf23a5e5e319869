"""The pools of each database and user: choice of host, start-up parameters and shared LISTEN."""
