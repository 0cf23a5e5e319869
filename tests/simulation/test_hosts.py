"""Judging hosts by their probes, on a clock of the test's own."""

import math

import pytest

from pgweir.fleet.coordinator import Coordinator
from pgweir.fleet.messages import HOME, Allocation, FleetStatus, Report, ReportRequest, ServerUsage
from pgweir.health.group import ReplicationGroup
from pgweir.health.host import HostState
from pgweir.health.probe import ProbeFailure, ProbeResult
from pgweir.health.view import RoutingState

SILENT, REFUSED = ProbeFailure("no answer", False), ProbeFailure("refused", True)


class Scene:
    def __init__(self):
        self.now, self.group = 100.0, ReplicationGroup()
        self.group.hosts = self.a, self.b = [HostState(name, 0.0) for name in "ab"]

    def tick(self, seconds=0.01):
        self.now += seconds
        return self.now

    def primary(self, host, inserted=1000, flushed=None, timeline=1):
        self.group.on_probe(
            host, ProbeResult(self.tick(), False, 1, inserted, flushed or inserted, timeline), self.tick()
        )

    def standby(self, host, replayed=1000, received=None, streaming=True, timeline=0):
        result = ProbeResult(self.tick(), True, 1, replayed, received or replayed, timeline, streaming, 3600.0)
        self.group.on_probe(host, result, self.tick())
        return self.group.view_of(host)

    def fail(self, host, failure):
        host.failed(failure, self.tick())
        self.group.choose(self.now)

    def duties(self):
        return [self.group.view_of(host).routing for host in self.group.hosts]


@pytest.fixture
def scene():
    made = Scene()
    for _ in range(2):
        made.primary(made.a)
        made.standby(made.b)
    assert made.duties() == [RoutingState.WRITES, RoutingState.READS]
    return made


def test_a_claim_that_overlaps_a_probe_in_flight_is_a_failover_and_no_conflict(scene):
    scene.primary(scene.b, timeline=2)
    assert scene.duties() == [RoutingState.IDLE, RoutingState.IDLE]
    scene.fail(scene.a, SILENT)
    assert scene.duties() == [RoutingState.GONE, RoutingState.WRITES] and scene.group.failovers == 1


@pytest.mark.parametrize(("failure", "duty"), [(SILENT, RoutingState.DRAINING), (REFUSED, RoutingState.WRITES)])
def test_silence_does_not_settle_a_conflict(scene, failure, duty):
    scene.primary(scene.b, timeline=2)
    scene.primary(scene.a)
    assert scene.duties() == [RoutingState.DRAINING, RoutingState.DRAINING]
    scene.fail(scene.a, failure)
    scene.primary(scene.b, timeline=2)
    assert scene.duties() == [RoutingState.GONE, duty]
    scene.standby(scene.a)
    assert scene.duties()[1] is RoutingState.WRITES


def test_each_fall_doubles_the_probation_until_it_is_forgiven(scene):
    def probation():
        scene.fail(scene.b, REFUSED)
        began = scene.now
        while scene.standby(scene.b).routing is not RoutingState.READS:
            scene.tick(0.1)
        return round(scene.now - began)

    assert [probation() for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    scene.tick(300)
    assert probation() == 1


def test_an_hour_of_idleness_is_no_delay_and_a_stopped_stream_is(scene):
    scene.tick(3600)
    scene.primary(scene.a)
    assert scene.standby(scene.b).delay == 0
    scene.primary(scene.a, 2000)
    assert 0 < scene.standby(scene.b).delay < 0.1
    assert scene.standby(scene.b, 2000).delay == 0
    scene.tick(5)
    scene.primary(scene.a, 2000)
    assert 5 < scene.standby(scene.b, 2000, streaming=False).delay < 5.2


def test_what_the_primary_has_not_flushed_is_no_delay_but_may_hold_a_commit(scene):
    committed_at = scene.tick()
    scene.primary(scene.a, 1500, flushed=1000)
    view = scene.standby(scene.b)
    assert view.delay == 0 and view.fresh_as_of < committed_at
    assert scene.standby(scene.b, 1500).fresh_as_of > committed_at
    scene.primary(scene.a, 8192 + 24, flushed=8192)  # the new page has only its header
    assert scene.standby(scene.b, 8192).fresh_as_of > scene.now - 0.05
    scene.primary(scene.a, 17000, flushed=16384)  # the flush ended inside a record
    assert scene.standby(scene.b, 16300, received=16384).delay == 0


@pytest.mark.parametrize("stray", [{"replayed": 9000}, {"timeline": 7}])
def test_a_standby_of_another_server_is_never_fresh(scene, stray):
    scene.standby(scene.b, **stray)
    scene.primary(scene.a, 1000)
    view = scene.standby(scene.b, **stray)
    assert (view.delay, view.fresh_as_of, view.problem) == (math.inf, -math.inf, "it does not follow the primary")


@pytest.mark.parametrize("timeline", [0, 2])
def test_beside_a_former_primary_only_its_timeline_vouches_for_a_standby(scene, timeline):
    scene.group.hosts.append(third := HostState("c", 0.0))
    scene.fail(scene.a, SILENT)
    for _ in range(2):
        scene.primary(scene.b, timeline=2)
        view = scene.standby(third, timeline=timeline)
    assert view.delay == 0 and (view.fresh_as_of > 0) == (timeline == 2)
    scene.a.detached = True
    scene.primary(scene.a)
    assert (scene.standby(third, timeline=timeline).delay == 0) == (timeline == 2)


def test_after_a_failover_a_fleet_keeps_room_for_members_that_have_yet_to_arrive():
    coordinator = Coordinator("first")
    coordinator.inherit(FleetStatus(members=2, held={HOME: 7}), 0)
    coordinator.lead("term")
    coordinator.receive(ReportRequest(term="term"), 1, 0)
    coordinator.saw_members({1}, set(), 0)
    stakes = {HOME: ServerUsage(held=2, wanted=20, probes=1)}
    coordinator.receive(
        Report(member="first", label="", cap=20, term="term", serial=0, seated=False, stakes=stakes), 1, 0
    )
    shares = [
        each.slots[HOME] for now in (0.5, 1, 11) for _, each in coordinator.decide(now) if isinstance(each, Allocation)
    ]
    assert shares == [2, 20 - 4 - 5 - 2, 20 - 4]  # its control connection and probe, and as many for a newcomer
