"""Counting the usable CPU cores, for `workers: auto`."""

import math
import os
from pathlib import Path

from pgweir.config.values import MAX_WORKERS
from pgweir.runtime.cgroup import cgroup_limits


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max", root)
    return max(math.ceil(min(cores, MAX_WORKERS, *(quota / period for quota, period in quotas))), 1)
