"""The entry point of a worker process, which the supervisor starts with `python -m pgweir.workers`."""

from pgweir.workers.worker import main

main()
