"""What the members of a fleet say to each other. Members of other versions must be able to read it."""

from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field, TypeAdapter

HOME: Final = ""  # the name of the server on which they meet; any other goes by its address

Count = Annotated[int, Field(ge=0, lt=1 << 31)]


class ServerUsage(BaseModel):
    """A member's, in one server."""

    held: Count = 0  # it has no more connections than this, and will open no more
    wanted: Count = 0
    kept: Count = 0  # with those that it would keep idle if nobody wanted them
    listening: Count = 0  # of those held, the ones that it cannot give back
    listeners: Count = 0  # of those wanted, likewise
    probes: Count = 0  # beside those held
    pids: list[Count] = []


class Report(BaseModel):
    """From a member to the stewards."""

    kind: Literal["report"] = "report"
    member: str
    label: str
    cap: Count
    term: str  # of the latest roll call that it has heard
    serial: Count  # of the latest share in that term; 0 if there has been none
    seated: bool  # it has had a share since it last connected
    leaving: bool = False
    stakes: dict[str, ServerUsage]


class OrphanBackends(BaseModel):
    """From the leader to the stewards: backends whose member has gone."""

    kind: Literal["wards"] = "wards"
    pids: dict[str, list[Count]]


class ListMembers(BaseModel):
    """To the leader, who answers with the roll."""

    kind: Literal["question"] = "question"
    member: str


class ReportRequest(BaseModel):
    """To all, from a new leader, or with no term from a new steward."""

    kind: Literal["roll call"] = "roll call"
    term: str = ""


class Allocation(BaseModel):
    kind: Literal["share"] = "share"
    term: str
    serial: Count
    slots: dict[str, Count]


class FleetStatus(BaseModel):
    """From the leader to all."""

    kind: Literal["bulletin"] = "bulletin"
    members: Count = 0
    cap: Count = 0  # the lowest that any member has
    highest_cap: Count = 0
    listeners: Count = 0  # on the server where they meet
    probes: Count = 0  # likewise
    held: dict[str, int] = {}
    wanted: dict[str, int] = {}

    @property
    def needed(self) -> int:
        return least_cap(self.members, self.probes > 0) + self.listeners


class MemberList(BaseModel):
    kind: Literal["roll"] = "roll"
    rows: list[tuple[str, str, str, Count, Count, Count]]  # a label, a role, a server, held, wanted and its cap


Message = Report | OrphanBackends | ListMembers | ReportRequest | Allocation | FleetStatus | MemberList
MESSAGE: Final[TypeAdapter[Message]] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])

# Who a message is for, if not for the member of that name.
EVERYONE: Final = "all"
COORDINATORS: Final = "stewards"
Envelope = tuple[str, Message]


def least_cap(members: int, probed: bool) -> int:
    """A control connection, any probe and a slot for each, and the first two for a newcomer."""
    return members + (members + 1) * (1 + probed)


def too_small(cap: int, members: int, needed: int) -> str:
    return (
        f"max_server_connections ({cap}) is too small for {members} instances, which need {needed}: "
        "a control connection and a slot each, any probes and shared listeners, and a spare. "
        "Raise it, or run a few shared instances instead of sidecars"
    )
