"""The memory limit of each instance.

It is checked by sampling, not enforced by a cgroup, which would need privileges. The measure is PSS summed over the
parent and its workers, the nearest to what a cgroup counts. A peak between two samples goes unseen.
"""

import contextlib
import threading

import psutil

LIMIT = 200  # MB
INTERVAL = 0.02
SAMPLES_PER_LISTING = 10  # listing a process's children reads all of /proc


class MemoryWatch:
    def __init__(self, fleet, record):
        self._record = record
        self._peaks = dict.fromkeys(fleet, 0)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        peaks = ", ".join(f"{peak:.0f} MB with workers: {each.workers}" for each, peak in self._peaks.items())
        self._record.remarks.append(f"peak memory of an instance (PSS), under a limit of {LIMIT} MB: {peaks}")

    def _watch(self):
        with self._record.catching():
            while not self._done.is_set():
                listing = {instance: instance.pgweir.processes() for instance in self._peaks}
                for _ in range(SAMPLES_PER_LISTING):
                    for instance, processes in listing.items():
                        self._sample(instance, processes)
                    self._done.wait(INTERVAL)

    def _sample(self, instance, processes):
        used = sum(map(_pss, processes)) / 2**20
        self._peaks[instance] = max(self._peaks[instance], used)
        complaint = f"the instance with workers: {instance.workers} has {used:.0f} MB, under a limit of {LIMIT}"
        self._record.check("memory", used <= LIMIT, complaint)


def _pss(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss
    return 0
