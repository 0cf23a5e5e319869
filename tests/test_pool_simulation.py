"""Pools under one budget, on a virtual clock, with seeded random clients and faults."""

import heapq
import itertools
import random

import pytest

from pgweir.limits.cap import Cap
from pgweir.limits.permits import PoolPermits
from pgweir.pool.connector import Connector, Limits
from pgweir.pool.pool import OVERFLOW_GRACE, Pool
from pgweir.pool.queue import Waiter
from pgweir.pool.slot import CloseReason, SlotState


class World:
    def __init__(self, seed, cap):
        self.dice = random.Random(seed)
        self.time = 0.0
        self.cap = Cap(cap)
        self.elsewhere = Cap(cap)
        self.narrower = []  # caps on databases and on users
        self.servers = []
        self.fault_rate = 0.0
        self._events = []
        self._order = itertools.count()

    def after(self, delay, action):
        heapq.heappush(self._events, (self.time + delay, next(self._order), action))

    def open_under(self, cap):
        return sum(each is cap for server in self.servers for each in server.real.values())

    def faulty(self):
        return self.dice.random() < self.fault_rate

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.time, _, action = heapq.heappop(self._events)
            action()
            for budget in (self.cap, self.elsewhere):
                assert self.open_under(budget) == budget.used
            for cap in self.narrower:
                assert sum(len(each.real) for each in self.servers if cap in each.caps) == cap.used <= cap.limit
        self.time = until


class Server(Connector):
    """Keeps its own count of the connections that really exist."""

    def __init__(self, world, limits, *caps):
        self.world = world
        self.real, self.lent, self.line, self.outcomes = {}, set(), [], []
        self.cap = world.cap
        self.timer = None
        self.caps = caps
        self.opened = 0
        self.pool = Pool(limits, self, PoolPermits(world.cap, *caps))
        self.pool.permits.enrol(self.pool)
        world.servers.append(self)

    def now(self):
        return self.world.time

    def random(self):
        return self.world.dice.random()

    def wake_at(self, when):
        self.timer = timer = object()
        self.world.after(max(when - self.now(), 0) + 1e-6, lambda: self.timer is timer and self.pool.wake())

    def soon(self, action):
        self.world.after(self.world.dice.uniform(0.001, 0.02), action)

    def open(self, slot):
        self.real[slot] = self.cap
        self.opened += 1
        assert len(self.real) <= self.pool.limits.max_size and self.world.open_under(self.cap) <= self.cap.limit
        assert not self.pool.paused

        def outcome():
            if self.world.faulty():
                del self.real[slot]
                self.pool.open_failed(slot, OSError(), self.world.faulty())
            else:
                self.pool.opened(slot)

        self.soon(outcome)

    def ping(self, slot):
        self.soon(lambda: self.gone(slot) if self.world.faulty() else self.pool.release(slot))

    def close(self, slot, reason):
        assert slot not in self.lent
        self.soon(lambda: self.gone(slot))

    def gone(self, slot):
        del self.real[slot]
        self.pool.closed(slot)

    def timeout_error(self, waited):
        assert self.pool.limits.timeout <= waited + 1e-9
        return TimeoutError()


class Request(Waiter):
    def __init__(self, server, startup_key=b"", holding=0.01, then=None):
        super().__init__(startup_key, None)
        self.server, self.holding, self.then = server, holding, then
        self.asked = server.now()
        server.line.append(self)
        if slot := server.pool.take(self):
            self.granted(slot)
        else:
            server.pool.enqueue(self)

    def granted(self, slot):
        server = self.server
        assert next(each for each in server.line if each.startup_key == self.startup_key) is self, "out of turn"
        assert slot.startup_key == self.startup_key and slot in server.real and slot not in server.lent
        assert server.now() <= slot.opened_at + server.pool.limits.recycle + 1e-3
        assert server.real[slot] is server.cap and not server.pool.paused
        server.lent.add(slot)
        self.end("served")
        server.world.after(self.holding, lambda: self.give_back(slot))

    def give_back(self, slot):
        self.server.lent.remove(slot)
        if self.server.world.faulty():
            self.server.pool.discard(slot, CloseReason.UNUSABLE)
        else:
            self.server.pool.release(slot)
        if self.then:
            self.then()

    def refused(self, error):
        self.end("refused")

    def give_up(self):
        if self.waiting:
            self.server.pool.withdraw(self)
            self.end("withdrawn")

    def end(self, outcome):
        timeout = self.server.pool.limits.timeout
        assert self.server.now() - self.asked <= (timeout + 1e-3 if timeout else 1)
        self.server.line.remove(self)
        self.server.outcomes.append(outcome)


@pytest.mark.parametrize("seed", range(150))
def test_limits_order_and_no_waiter_lost(seed):
    dice = random.Random(seed)
    world = World(seed, cap=dice.choice([1, 2, 5, 100]))
    world.fault_rate = dice.choice([0, 0.02, 0.3])
    for _ in range(dice.randint(1, 4)):
        sizes = dice.choice([0, 1, 3]), dice.choice([-1, 0, 2])
        Server(world, Limits(*sizes, dice.choice([-1, 0.5, 8]), dice.choice([0, 0.3, 30]), dice.random() < 0.7))
    flavors = dice.choice([[b""], [b"", b"", b"a", b"b"]])
    for _ in range(300):
        world.run(world.time + dice.choice([0, 0, 0.001, 0.02, 0.1, 2]) * dice.random())
        request = Request(dice.choice(world.servers), dice.choice(flavors), dice.choice([0.001, 0.05, 0.6]))
        if dice.random() < 0.05:
            world.after(dice.random() / 10, request.give_up)
    world.run(world.time + 40 + OVERFLOW_GRACE)
    assert sum(len(server.outcomes) for server in world.servers) == 300
    for server in world.servers:
        assert not server.line and all(slot.state is SlotState.IDLE for slot in server.pool.slots)
        assert len(server.real) <= (server.pool.limits.kept if server.pool.limits.recycle > 100 else 0)
        if not world.fault_rate and server.pool.limits.timeout == 30:
            assert "refused" not in server.outcomes


@pytest.mark.parametrize("seed", range(150))
def test_an_operator_may_change_anything_at_any_time(seed):
    def limits():
        return Limits(dice.choice([0, 1, 3]), dice.choice([-1, 0, 2]), dice.choice([-1, 0.5, 8]), 1000, True)

    def move(server):
        server.pool.permits.forget(server.pool)
        server.cap = world.elsewhere if server.cap is world.cap else world.cap
        server.pool.move_to(PoolPermits(server.cap))
        server.pool.permits.enrol(server.pool)
        server.pool.start_afresh(CloseReason.RECONFIGURED)

    changes = [
        move,
        lambda server: server.pool.resize(limits()),
        lambda server: server.pool.pause(not server.pool.paused),
        lambda server: server.pool.start_afresh(CloseReason.COMMANDED),
        lambda server: server.cap.configure(dice.choice([1, 2, 5, 100]), False),
    ]
    dice = random.Random(seed)
    world = World(seed, 5)
    world.fault_rate = dice.choice([0, 0.1])
    for _ in range(dice.randint(1, 3)):
        Server(world, limits())
    for _ in range(300):
        world.run(world.time + dice.choice([0, 0.001, 0.02, 0.1, 2]) * dice.random())
        Request(dice.choice(world.servers), dice.choice([b"", b"", b"a"]), dice.choice([0.001, 0.05, 0.6]))
        if dice.random() < 0.2:
            dice.choice(changes)(dice.choice(world.servers))
    for server in world.servers:
        server.pool.pause(False)
    world.run(world.time + 200)
    for server in world.servers:
        assert not server.line and len(server.real) <= server.pool.limits.kept
        assert server.cap.used <= server.cap.limit and set(server.real.values()) <= {server.cap}


@pytest.mark.parametrize("seed", range(100))
def test_caps_on_databases_and_users_hold_together(seed):
    dice = random.Random(seed)
    world = World(seed, dice.choice([2, 5, 100]))
    world.fault_rate = dice.choice([0, 0.05])
    world.narrower = [Cap(dice.choice([1, 2, 100])) for _ in range(4)]
    for caps in itertools.product(world.narrower[:2], world.narrower[2:]):
        more = {
            "least": dice.choice([0, 2]),
            "overflow_delay": dice.choice([0, 0.2]),
            "idle_timeout": dice.choice([0, 1]),
        }
        Server(world, Limits(dice.choice([1, 3]), 2, -1, -1, True, round_robin=dice.random() < 0.5, **more), *caps)
    for _ in range(300):
        world.run(world.time + dice.choice([0, 0.001, 0.02, 0.1, 2]) * dice.random())
        Request(dice.choice(world.servers), dice.choice([b"", b"", b"a"]), dice.choice([0.001, 0.05, 0.3]))
        dice.choice(world.servers).pool.top_up()
    world.run(world.time + 100)
    for server in world.servers:
        limits = server.pool.limits
        assert not server.line and len(server.real) <= (limits.least if limits.idle_timeout == 1 else limits.kept)


def test_a_pool_that_two_caps_hold_up_closes_nothing_in_vain():
    world = World(0, 100)
    world.narrower = database, user = [Cap(1), Cap(1)]
    holder, sibling, blocked = (
        Server(world, Limits(5, 0, -1, -1, True), *caps) for caps in ([user], [database], [database, user])
    )
    Request(holder, holding=10)
    Request(blocked)
    for _ in range(90):
        Request(sibling)
        world.run(world.time + 0.1)
    assert (sibling.opened, blocked.outcomes) == (1, [])
    world.run(12)
    assert blocked.outcomes == ["served"]


def test_overflow_waits_for_its_delay():
    world = World(0, 100)
    server = Server(world, Limits(1, 2, -1, 30, True, overflow_delay=2))
    opened = []
    for moment in (1, 1.9, 2.1, 2.9, 3.1, 9):
        if len(opened) < 2:
            Request(server, holding=20), Request(server, holding=20)
        world.run(moment)
        opened.append(server.opened)
    assert opened == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("cap", "pools"), [(1, 3), (4, 2), (3, 8)])
def test_no_pool_starves(cap, pools):
    world = World(0, cap)

    def keep_asking(server):
        Request(server, then=lambda: keep_asking(server))

    for _ in range(pools):
        server = Server(world, Limits(10, 0, -1, 30, True))
        for _ in range(10):
            keep_asking(server)
        world.run(world.time + 0.5)
    for server in world.servers:
        server.outcomes.clear()
    world.run(world.time + 20)
    served = [server.outcomes.count("served") for server in world.servers]
    assert min(served) > max(served) / 4


def test_recycling_is_spread_over_the_last_fifth():
    world = World(0, 1000)
    server = Server(world, Limits(200, 0, 100, 30, True))
    for _ in range(200):
        Request(server, holding=1)
    left = []
    for moment in (79.9, 90, 100.1):
        world.run(moment)
        left.append(len(server.real))
    assert left[0] == 200 and 70 < left[1] < 130 and left[2] == 0
