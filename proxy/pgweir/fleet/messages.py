"""The messages between a fleet's members, sent as JSON by NOTIFY.

Members of other versions must be able to read them, so field names and `kind` values must not change.
"""

from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field, TypeAdapter

HOME: Final = ""  # the home server's name in messages; any other server goes by its address

Count = Annotated[int, Field(ge=0, lt=1 << 31)]


class ServerUsage(BaseModel):
    """One member's use of one server, in connections."""

    held: Count = 0  # it has no more connections than this, and will open no more
    wanted: Count = 0
    kept: Count = 0  # `wanted`, plus the idle connections that it would keep if no other member wanted them
    listening: Count = 0  # of `held`: shared listeners, which cannot be released
    listeners: Count = 0  # of `wanted`: shared listeners
    probes: Count = 0  # probe connections, which are not part of `held`
    pids: list[Count] = []


class Report(BaseModel):
    """From a member to the coordinators: its usage, and the latest allocation that it has received."""

    kind: Literal["report"] = "report"
    member: str
    label: str
    cap: Count
    term: str  # identifies the latest leadership that it has heard of
    serial: Count  # of the latest allocation in that term; 0 if there has been none
    seated: bool  # it has received an allocation since it last connected
    leaving: bool = False
    stakes: dict[str, ServerUsage]  # by server


class OrphanBackends(BaseModel):
    """From the leader to the coordinators: backends whose member has gone, by server."""

    kind: Literal["wards"] = "wards"
    pids: dict[str, list[Count]]


class ListMembers(BaseModel):
    """To the leader, for SHOW FLEET. It answers with a `MemberList`."""

    kind: Literal["question"] = "question"
    member: str


class ReportRequest(BaseModel):
    """To all members: report again. A new leader sends it with its term, and a new coordinator with none."""

    kind: Literal["roll call"] = "roll call"
    term: str = ""


class Allocation(BaseModel):
    """From the leader to one member: the slots that it may use, by server."""

    kind: Literal["share"] = "share"
    term: str
    serial: Count
    slots: dict[str, Count]


class FleetStatus(BaseModel):
    """From the leader to all members: the fleet's totals, for metrics, warnings and failovers."""

    kind: Literal["bulletin"] = "bulletin"
    members: Count = 0
    cap: Count = 0  # the lowest that any member has
    highest_cap: Count = 0
    listeners: Count = 0  # on the home server
    probes: Count = 0  # likewise
    held: dict[str, int] = {}
    wanted: dict[str, int] = {}

    @property
    def needed(self) -> int:
        return min_cap(self.members, self.probes > 0) + self.listeners


class MemberList(BaseModel):
    """From the leader to one member: the rows of SHOW FLEET."""

    kind: Literal["roll"] = "roll"
    rows: list[tuple[str, str, str, Count, Count, Count]]  # a label, a role, a server, held, wanted and its cap


class Cancel(BaseModel):
    """To all members: a CancelRequest for a client that the sender does not have."""

    kind: Literal["cancel"] = "cancel"
    member: str
    number: int
    key: Annotated[str, Field(pattern="^([0-9a-f]{2}){8,36}$")]


class Cancelled(BaseModel):
    """From the member that has the client, once its server has the cancel. The fields are those of the `Cancel`."""

    kind: Literal["cancelled"] = "cancelled"
    member: str
    number: int


Message = (
    Report | OrphanBackends | ListMembers | ReportRequest | Allocation | FleetStatus | MemberList | Cancel | Cancelled
)
MESSAGE: Final[TypeAdapter[Message]] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])

# Addressees, other than a member's name. They are part of the NOTIFY channels' names.
EVERYONE: Final = "all"
COORDINATORS: Final = "stewards"
CANCELS: Final = "cancels"  # all members too, except those of a version that could not read these messages
Envelope = tuple[str, Message]


def min_cap(members: int, probed: bool) -> int:
    """The lowest cap that works: a control connection, any probe and a slot for each member.

    It includes a spare control connection and probe for a new member.
    """
    return members + (members + 1) * (1 + probed)


def too_small(cap: int, members: int, needed: int) -> str:
    return (
        f"max_server_connections ({cap}) is too small for {members} instances, which need {needed}: "
        "a control connection and a slot each, any probes and shared listeners, and a spare. "
        "Raise it, or run a few shared instances instead of sidecars"
    )
