"""Counting the usable CPU cores, for `workers: auto`."""

import contextlib
import math
import os
from pathlib import Path

from pgweir.config.values import MAX_WORKERS


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(cores, MAX_WORKERS, *_quotas(root))), 1)


def _quotas(root: Path) -> list[float]:
    """The CPU quotas, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    quotas, groups = [], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                with contextlib.suppress(OSError, ValueError):  # "max", which means no quota, fails to parse
                    directory = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
                    quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                    quotas += [quota / period] if quota > 0 else []
    return quotas
