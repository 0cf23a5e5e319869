"""The parts of a running pgweir that operators see and act on."""

from collections.abc import Callable
from typing import Final

from pgweir import __version__
from pgweir.access.files import Files
from pgweir.admin.reload import Reloader
from pgweir.admin.shutdown import Shutdown
from pgweir.admin.statistics import Statistics
from pgweir.client import connection
from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.config.model import Config
from pgweir.pool.histogram import Histogram

COMPILED: Final = not connection.__file__.endswith(".py")
VERSION: Final = f"pgweir {__version__} ({'compiled' if COMPILED else 'not compiled'})"


class Instance:
    def __init__(self, config: Config, files: Files, read_again: Callable[[], Config]) -> None:
        self.cluster = Cluster(config, files)
        self.reception = Reception(config, files, self.cluster)
        self.reloader = Reloader(read_again, self.cluster, self.reception)
        self.shutdown = Shutdown(self.cluster, self.reception)
        self.statistics = Statistics(self.cluster)
        self.lags = Histogram()
