"""What may have changed in a session since the server was last asked."""


class DirtyState:
    def __init__(self) -> None:
        self.names: set[bytes] = set()
        self.possible_names: set[bytes] = set()  # in the server's encoding; most are no settings at all
        self.listed = False  # any setting in pg_settings
        self.unnamed = False  # even a custom setting whose name is not known
        self.reset = False  # settings may have gone back to their start-up values
        self.reset_unrestored: set[bytes] = set()  # these, or EVERY one, to the connection's instead of the client's
        self.list_respelled = False  # a list was put back in another spelling
        self.holds = False  # advisory locks, temporary objects, held cursors
        self.listens = False
        self.channels = 0  # LISTEN statements sent
        self.unlistens: dict[bytes, bytes] = {}  # by the marker that shows whether each was committed
        self.unmarked_unlistens: set[bytes] = set()
        self.failed = False  # a statement failed, so a name may be one that cannot be set

    def suspect_everything(self) -> None:
        self.listed = self.unnamed = self.holds = self.listens = True
