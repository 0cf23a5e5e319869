"""The states of a client that has logged in. docs/architecture.md has the diagram.

A client's requests go to a server only while it is ACTIVE, but for a first batch that goes behind its settings, and a
pipelined read. In the other states they are held in its scanner, which `ClientConnection.advance` runs again after
every event that may let them go on.
"""

from enum import Enum


class ClientState(Enum):
    """Where a client is in the cycle of acquiring, using and releasing a server connection."""

    IDLE = "idle"  # no server connection, and no request that needs one
    WAITING = "waiting"  # in a pool's queue
    PIPELINED = "pipelined"  # its read has been sent with other clients', and is still held in case it must run again
    PREPARING = "preparing"  # it has a server connection, on which pgweir is applying its settings
    ACTIVE = "active"  # messages are relayed; a pinned or session-mode client stays here between transactions
    CHECKING = "checking"  # its transaction has ended, and pgweir is finding out what it left on the connection
    CLOSED = "closed"
