"""From an accepted socket to a logged-in client: start-up packet, HBA rules, passwords and client limits."""
