"""A pool's settings, in the form in which the relay reads them for each request."""

from pgweir.config.sections import Database, PoolSettings
from pgweir.config.values import as_sql


class SessionOptions:
    """An immutable snapshot of a pool's settings. A reload makes a new one."""

    def __init__(self, settings: PoolSettings) -> None:
        self.custom_settings = {name.encode().lower() for name in settings.custom_settings}
        self.simple_queries = settings.allow_simple_queries
        self.reset_query = as_sql(settings.server_reset_query)
        self.always_reset = settings.server_reset_query_always
        self.strict = settings.strict_state
        self.pipeline_reads = settings.pipeline_reads
        self.routes_reads = isinstance(settings, Database) and settings.routes_reads
        self.routes_selects = settings.read_routing == "selects"
        self.reads_own_writes = settings.read_your_writes != "off"
        self.reads_pools_writes = self.routes_reads and settings.read_your_writes == "pool"
