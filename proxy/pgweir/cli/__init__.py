"""The command-line programs: pgweir and pgweir-bouncer."""
