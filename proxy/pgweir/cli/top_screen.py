"""The screen layout of `pgweir top`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from rich.cells import cell_len
from rich.console import Group
from rich.text import Text

from pgweir.cli.console_link import Records
from pgweir.console.host_tables import UNPROBED
from pgweir.doctor.finding import span
from pgweir.runtime.escape import escape_controls

GAP: Final = 2
NARROWEST_NAME: Final = 12
LONG_HOLD: Final = 5.0


@dataclass(frozen=True)
class Snapshot:
    """The console's tables from one poll."""

    pools: Records
    waiters: Records
    holders: Records
    pins: Records
    fleet: Records
    hosts: Records


@dataclass(frozen=True)
class Column:
    """One column of a panel."""

    title: str
    drop_order: int  # on a narrow screen the highest is dropped first; 0 is never dropped
    read: Callable[[dict[str, Any]], object]
    is_name: bool = False


@dataclass(frozen=True)
class Panel:
    """One titled table on the screen."""

    title: str
    columns: list[Column]
    records: Records
    alarming: Callable[[dict[str, Any]], bool] = lambda _: False


def _limit(pool: dict[str, Any]) -> int:
    own = pool["pool_size"] + pool["max_overflow"] if pool["pool_size"] and pool["max_overflow"] >= 0 else 1 << 30
    return int(min(own, pool["max_server_connections"]) * max(pool["hosts"], 1))


POOL: Final = Column("pool", 2, lambda row: f"{row['database']}/{row['user']}", True)
APPLICATION: Final = Column("application", 0, lambda row: row["application_name"] or "(no name)", True)
WHERE: Final = [
    Column("id", 1, lambda row: row["id"]),
    POOL,
    Column("server pid", 3, lambda row: row["server_pid"]),
    Column("from", 4, lambda row: f"{row['addr']}:{row['port']}".removesuffix(":0")),
]
POOL_COLUMNS: Final = [
    Column("pool", 0, POOL.read, True),
    Column("busy", 0, lambda row: f"{row['active']}/{_limit(row)}"),
    Column("waiting", 0, lambda row: row["waiting"]),
    Column("longest", 3, lambda row: span(row["longest_wait"]) if row["waiting"] else "-"),
    Column("clients", 4, lambda row: row["clients"]),
    Column("idle", 6, lambda row: row["idle"]),
    Column("pinned", 7, lambda row: row["pinned"]),
    Column("tx/s", 2, lambda row: f"{row['rate']:.0f}"),
    Column("mean wait", 8, lambda row: span(row["mean_wait"])),
    Column("timeouts", 5, lambda row: row["timeouts"]),
    Column("peak", 9, lambda row: row["peak_active"]),
    Column("state", 1, lambda row: row["state"]),
]
WAITER_COLUMNS: Final = [
    APPLICATION,
    Column("clients", 0, lambda row: row["clients"]),
    Column("longest", 0, lambda row: span(row["longest_wait"])),
    POOL,
]
HOLDER_COLUMNS: Final = [
    APPLICATION,
    Column("held", 0, lambda row: span(row["held_seconds"])),
    Column("doing", 0, lambda row: row["state"], True),
    *WHERE,
]
PIN_COLUMNS: Final = [
    APPLICATION,
    Column("for", 0, lambda row: span(row["pinned_seconds"])),
    Column("reason", 0, lambda row: row["reason"], True),
    *WHERE,
]
HOST_COLUMNS: Final = [
    Column("host", 0, lambda row: row["name"], True),
    Column("role", 0, lambda row: row["role"]),
    Column("status", 0, lambda row: row["status"]),
    Column("serves", 2, lambda row: row["serves"]),
    Column("delay", 1, lambda row: "-" if row["delay"] is None else span(row["delay"])),
    Column("busy", 4, lambda row: f"{row['active']}/{row['connections']}"),
    Column("reads", 6, lambda row: row["reads"]),
    Column("since", 7, lambda row: row["since"][5:19]),
    Column("database", 3, lambda row: row["database"], True),
    Column("problem", 5, lambda row: row["problem"], True),
]
FLEET_COLUMNS: Final = [
    Column("member", 0, lambda row: (row["member"] or "(left behind)") + " *" * (row["self"] == "yes"), True),
    Column("held", 0, lambda row: row["held"]),
    Column("wanted", 0, lambda row: row["wanted"]),
    Column("cap", 2, lambda row: row["max_server_connections"] or "-"),
    Column("role", 1, lambda row: row["role"], True),
    Column("server", 3, lambda row: row["server"], True),
]


def screen(
    address: str, before: Snapshot | None, latest: Snapshot, error_text: str, width: int, height: int | None
) -> Group:
    """Render `latest`, with rates since `before`. With no `height`, no row is left out."""
    pools = sorted(_with_rates(before, latest), key=lambda pool: (-pool["waiting"], -pool["active"], -pool["clients"]))
    panels = [
        Panel("Pools", POOL_COLUMNS, pools, lambda pool: pool["waiting"] or pool["state"] != "ok"),
        Panel("Longest holders", HOLDER_COLUMNS, latest.holders, lambda row: row["held_seconds"] > LONG_HOLD),
        Panel("Waiters", WAITER_COLUMNS, sorted(latest.waiters, key=lambda row: -row["longest_wait"])),
        Panel("Pins", PIN_COLUMNS, latest.pins),
    ]
    if hosts := [host for host in latest.hosts if host["status"] != UNPROBED]:
        panels.insert(1, Panel("Hosts", HOST_COLUMNS, hosts, lambda row: row["status"] != "up" or row["problem"]))
    if latest.fleet:
        members = sorted(latest.fleet, key=lambda row: (row["self"] != "yes", -row["held"]))
        panels.append(Panel("Fleet", FLEET_COLUMNS, members, lambda row: row["wanted"] > row["held"]))
    heading = f"pgweir at {address}  {time.strftime('%H:%M:%S')}" + ("" if height is None else "  q quits")
    lines = [Text(escape_controls(error_text), "bold red") if error_text else Text(escape_controls(heading), "bold")]
    for panel, count in zip(panels, _share_rows(panels, height), strict=True):
        lines += _panel(panel, count, width)
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines)


def _with_rates(before: Snapshot | None, latest: Snapshot) -> Records:
    """The pools, with rates since the previous snapshot, or since a pool's creation if it is newer than that."""
    earlier = {(pool["database"], pool["user"]): pool for pool in before.pools} if before else {}
    rated = []
    for pool in latest.pools:
        start = earlier.get((pool["database"], pool["user"]))
        if start is None or start["age"] >= pool["age"]:
            start = dict.fromkeys(pool, 0)
        done, seconds, waited = (max(pool[key] - start[key], 0) for key in ("transactions", "age", "wait_seconds"))
        rated.append(
            pool | {"rate": done / max(seconds, 1e-6), "mean_wait": waited / max(pool["loans"] - start["loans"], 1)}
        )
    return rated


def _share_rows(panels: list[Panel], height: int | None) -> list[int]:
    """How many rows each panel shows. They get one at a time in turn, so a long panel cannot push others off."""
    if height is None:
        return [len(panel.records) for panel in panels]
    counts, left = [0] * len(panels), height - 1 - sum(3 if panel.records else 2 for panel in panels)
    for row in range(height):
        for index, panel in enumerate(panels):
            if row < len(panel.records) and (left > 0 or row == 0):
                counts[index] += 1
                left -= 1
    return counts


def _panel(panel: Panel, count: int, width: int) -> list[Text]:
    records = panel.records[:count]
    if not records:
        return [Text(), Text.assemble((panel.title, "bold"), (": none", "dim"))]
    cells = {column: [escape_controls(str(column.read(record))) for record in records] for column in panel.columns}
    widths = _fit({column: max(map(cell_len, [column.title, *texts])) for column, texts in cells.items()}, width)
    shown = f" ({count} of {len(panel.records)})" if count < len(panel.records) else ""
    lines = [
        Text(),
        Text(panel.title + shown, "bold"),
        _line({column: column.title for column in widths}, widths, "reverse"),
    ]
    for index, record in enumerate(records):
        style = "yellow" if panel.alarming(record) else ""
        lines.append(_line({column: cells[column][index] for column in widths}, widths, style))
    return lines


def _fit(widths: dict[Column, int], available: int) -> dict[Column, int]:
    """Fit columns into `available`: cut names to a third of it, then drop columns, then cut names further."""
    uncut = widths
    name_width = max(available // 3, NARROWEST_NAME)
    widths = {each: min(size, name_width) if each.is_name else size for each, size in uncut.items()}

    def excess() -> int:
        return sum(widths.values()) + GAP * (len(widths) - 1) - available

    while excess() > 0 and (last := max(widths, key=lambda column: column.drop_order)).drop_order:
        del widths[last]
    for column in reversed([each for each in widths if each.is_name]):
        widths[column] = max(min(widths[column] - excess(), uncut[column]), 1)
    return widths


def _line(texts: dict[Column, str], widths: dict[Column, int], style: str) -> Text:
    parts = []
    for column, text in texts.items():
        part = Text(text)
        part.truncate(widths[column], overflow="ellipsis")
        part.align("left" if column.is_name else "right", widths[column])
        parts.append(part)
    return Text(" " * GAP, style).join(parts)
