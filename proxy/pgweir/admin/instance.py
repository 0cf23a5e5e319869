"""The parts of a running pgweir that operators see and act on."""

from typing import Final

from pgweir import __version__
from pgweir.access.files import Files
from pgweir.admin.reload import Reloader
from pgweir.admin.shutdown import Shutdown
from pgweir.admin.statistics import Statistics
from pgweir.client import connection
from pgweir.client.login import Reception
from pgweir.cluster.cluster import Cluster
from pgweir.config.source import Source
from pgweir.pool.histogram import Histogram

COMPILED: Final = not connection.__file__.endswith(".py")
VERSION: Final = f"pgweir {__version__} ({'compiled' if COMPILED else 'not compiled'})"
# Exporters choose their columns by the first number here.
AS_PGBOUNCER: Final = f"PgBouncer 1.25.0 console of {VERSION}"


class Instance:
    def __init__(self, source: Source, files: Files) -> None:
        self.cluster = Cluster(source.config, files)
        self.reception = Reception(source.config, files, self.cluster)
        self.reloader = Reloader(source, self.cluster, self.reception)
        self.shutdown = Shutdown(self.cluster, self.reception)
        self.statistics = Statistics(self.cluster)
        self.lags = Histogram()
