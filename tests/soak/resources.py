"""Memory and descriptors, compared at two moments when pgweir has no clients and no pooled connections."""

import collections
import contextlib
import time

MEMORY_SLACK = 4  # MB, for caches that are still filling and for heap fragmentation
READINGS, INTERVAL = 10, 0.05

Usage = collections.namedtuple("Usage", "memory descriptors")


def usage_at_rest(fleet):
    processes = {name: each for instance in fleet for name, each in instance.lasting_processes().items()}
    with contextlib.ExitStack() as stack:
        for instance in fleet:
            _command(instance, "pause", "reconnect", "wait_close")
            stack.callback(_command, instance, "resume")
        readings = []
        for _ in range(READINGS):  # the least of several, since what is merely closing is no leak
            readings.append({name: each.num_fds() for name, each in processes.items()})
            time.sleep(INTERVAL)
        return {
            name: Usage(each.memory_info().rss / 2**20, min(reading[name] for reading in readings))
            for name, each in processes.items()
        }


def check_flat(early, late, record):
    for name, before in early.items():
        after = late[name]
        memory = f"{before.memory:.1f} MB early and {after.memory:.1f} late"
        descriptors = f"{before.descriptors} descriptors early and {after.descriptors} late"
        record.remarks.append(f"{name}: {memory}; {descriptors}")
        record.check("resources", after.memory <= before.memory + MEMORY_SLACK, f"the {name} has {memory}")
        record.check("resources", after.descriptors <= before.descriptors, f"the {name} has {descriptors}")


def _command(instance, *commands):
    with instance.console() as console:
        for command in commands:
            console.rows(command)
