"""Who gets which connection, and when connections open and close.

`take` and `release` are all that a transaction costs while connections are free or change hands
directly. Everything else ends in `serve`, which walks the waiters from the oldest and gives each a
connection or something to wait for. One timer, set for the earliest deadline, drives `wake`.
"""

from __future__ import annotations

import math
from typing import Final

from pgweir.pool.backoff import Backoff
from pgweir.pool.histogram import Histogram
from pgweir.pool.ports import Driver, Limits
from pgweir.pool.queue import Queue, Ticket
from pgweir.pool.quota import Quota
from pgweir.pool.slot import Reason, Slot, State

OVERFLOW_GRACE: Final = 5.0
RECYCLE_JITTER: Final = 0.2
PATIENCE: Final = 0.1  # how long a pool goes unserved before it may take room from a busy one
AFFINITY_SEARCH: Final = 64  # idle connections looked at for a match


class Pool:
    def __init__(self, limits: Limits, driver: Driver, quota: Quota) -> None:
        self.limits = limits
        self.slots: list[Slot] = []
        self.idle: list[Slot] = []  # most recently used last, so that the surplus goes unused
        self.waiters = Queue()
        self.last_failure: Exception | None = None
        self.paused = False
        self.waits = Histogram()
        self.timeouts = 0
        self.most_lent = 0
        self.most_wanted = 0  # lent and waited for, at one time
        self._lent = 0
        self._driver = driver
        self.quota = quota
        self._backoff = Backoff()
        self._coming: list[Slot] = []  # opening, or being pinged
        self._closing: dict[Slot, Pool | None] = {}  # each with the pool that gets its room
        self._former: dict[Slot, Quota] = {}  # opened under a quota that the pool has left
        self._inheriting = 0  # connections that other pools are closing for this one
        self._served_at = 0.0
        self._wake_at = math.inf
        self._serving = False

    # Borrowing

    def take(self, ticket: Ticket) -> Slot | None:
        """A connection, if one can be lent at once. Calls nobody back."""
        if self.waiters.first is not None or not self.idle:
            return None
        now = self._driver.now()
        slot = self._best_idle(ticket, now)
        if slot is None or now - slot.since > self.limits.ping_after:
            return None
        self._leave_idle(slot)
        self._lend(slot, now)
        return slot

    @property
    def exhausted(self) -> bool:
        """Every connection that it may have is in use."""
        return not self.idle and (len(self.slots) >= self.limits.most_after(0.0) or self.quota.full() or self.paused)

    def wants_back(self, slot: Slot) -> bool:
        now = self._driver.now()
        wanted = self.waiters.first is not None or self.quota.contended() or now >= slot.due_at
        return slot.retired or ((wanted or self._too_large()) and now - slot.since > PATIENCE)

    def enqueue(self, ticket: Ticket) -> None:
        ticket.since = self._driver.now()
        self.waiters.append(ticket)
        self.most_wanted = max(self.most_wanted, self._lent + self.waiters.length)
        if self.limits.timeout:
            self._wake_by(ticket.since + self.limits.timeout)
        if self.idle or len(self.slots) < self.limits.most or not self.limits.timeout:
            self.serve()

    def redirect_waiters(self) -> None:
        """Ask each where it should wait. The time that it has waited goes with it."""
        moving: dict[Pool, list[Ticket]] = {}
        for ticket in self.waiters.tickets():
            other = ticket.redirect()
            if other is not self:
                self.waiters.remove(ticket)
                moving.setdefault(other, []).append(ticket)
        for other, tickets in moving.items():
            other.waiters.merge(tickets)
        for other in moving:
            other.wake()

    @property
    def outstanding(self) -> int:
        return self._lent + self.waiters.length

    def withdraw(self, ticket: Ticket) -> None:
        if ticket.waiting:
            self._end_wait(ticket, self._driver.now())

    def release(self, slot: Slot) -> None:
        """Take back a connection that is fit to be lent again."""
        now = self._driver.now()
        if (
            slot.state is State.LENT
            and self.quota.contended()
            and not slot.retired
            and self.quota.claim(self, slot, now)
        ):
            return
        if now >= slot.due_at:
            self.discard(slot, slot.due_reason)
        elif self._too_large():
            self.discard(slot, Reason.RESIZED)
        else:
            self._leave_lists(slot)
            self._offer(slot, now)

    def set_aside(self, slot: Slot) -> None:
        """A lent connection is wanted for a brief query before its release. Waiters count on it, as during a ping."""
        self._leave_lists(slot)
        slot.state = State.PINGING
        self._coming.append(slot)

    def discard(self, slot: Slot, reason: Reason) -> None:
        if slot.state is not State.CLOSING and slot.state is not State.GONE:
            self._close(slot, reason, None)
            self.serve()

    # The driver's reports

    def opened(self, slot: Slot) -> None:
        now = self._driver.now()
        if slot.retired or self._too_large():
            self.discard(slot, slot.due_reason if slot.retired else Reason.RESIZED)
            return
        self._coming.remove(slot)
        self._backoff.succeeded()
        self.last_failure = None
        slot.opened_at = now
        slot.life = 1 - RECYCLE_JITTER * self._driver.random()
        slot.due_at = now + self.limits.recycle * slot.life
        self._offer(slot, now)
        self.serve()

    def open_failed(self, slot: Slot, error: Exception, hopeless: bool) -> None:
        """`hopeless`: waiting will not help, so tell the waiters who have no other connection to wait for."""
        now = self._driver.now()
        hopeless = hopeless and not slot.retired
        if not ((hopeless and slot.flavor) or slot.retired):  # one client's bad flavor says nothing of the server
            self.last_failure = error
            self._backoff.failed(now, self._driver.random())
        if hopeless and not any(other.flavor == slot.flavor and other.state is State.LENT for other in self.slots):
            for ticket in self.waiters.tickets():
                if ticket.waiting and ticket.flavor == slot.flavor:
                    self._end_wait(ticket, now)
                    ticket.refused(error)
        self.closed(slot)

    def closed(self, slot: Slot) -> None:
        """The connection has ended, whether or not the pool asked for that."""
        ping_failed = slot.state is State.PINGING and not slot.retired
        self._leave_lists(slot)
        slot.state = State.GONE
        self.slots.remove(slot)
        if ping_failed:
            self.retire([other for other in self.slots if other.state is not State.OPENING], Reason.RETIRED)
        heir = self._closing.pop(slot, None)
        if heir is not None:
            heir._inheriting -= 1
        self._former.pop(slot, self.quota).give_back(heir)
        self.serve()

    def wake(self) -> None:
        now = self._driver.now()
        self._wake_at = math.inf
        for slot in self.idle.copy():
            if now >= slot.due_at:
                self._close(slot, slot.due_reason, None)
        for slot in self.idle.copy():
            if self.size > self.limits.kept_here and now >= slot.since + OVERFLOW_GRACE:
                self._close(slot, Reason.OVERFLOW_UNUSED, None)
            elif self.size > self.limits.least_here and now >= slot.since + self.limits.idle_timeout:
                self._close(slot, Reason.IDLE, None)
        self._watch_idle()
        while self.limits.timeout and (ticket := self.waiters.first) is not None:
            if now < ticket.since + self.limits.timeout:
                self._wake_by(ticket.since + self.limits.timeout)
                break
            self._time_out(ticket, now)
        self.serve()

    def top_up(self) -> None:
        """Open connections ahead of demand, from room that nobody else wants."""
        while self.size < self.limits.least_here and not self.paused and not self.quota.contended():
            if not self._try_to_open(b"", self._driver.now()):
                break

    # For the operator

    def retire_all(self, reason: Reason) -> None:
        """Close idle connections now, and the others when they come back."""
        self.retire(self.slots, reason)

    def retire(self, slots: list[Slot], reason: Reason) -> None:
        for slot in slots:
            slot.due_at = 0.0
            slot.due_reason = reason
        for slot in self.idle.copy():
            if slot.retired:
                self._close(slot, reason, None)

    def start_afresh(self, reason: Reason) -> None:
        """Retire them all, and forget what they were up against: the next may lead elsewhere."""
        self.retire_all(reason)
        self._coming.clear()  # a connect to a dead host can take long, and no waiter should count on it
        self.forget_failures()

    def forget_failures(self) -> None:
        self._backoff.succeeded()
        self.last_failure = None
        self.serve()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if paused:
            self.start_afresh(Reason.PAUSED)
        self.serve()

    def resize(self, limits: Limits) -> None:
        self.limits = limits
        for slot in self.slots:
            if not slot.retired:
                slot.due_at = slot.opened_at + limits.recycle * slot.life
        while self.idle and self._too_large():
            self._close(self.idle[0], Reason.RESIZED, None)
        self.wake()

    def move_to(self, quota: Quota) -> None:
        """Its connections go on counting where they were opened, so they must all be retired next."""
        for slot in self.slots:
            self._former.setdefault(slot, self.quota)
        self.quota = quota

    # For the quota

    @property
    def staying(self) -> int:
        """Its connections under the present quota that are not closing."""
        return len([slot for slot in self.slots if slot not in self._closing and slot not in self._former])

    @property
    def size(self) -> int:
        """The connections that it will have once those now closing are gone."""
        return len(self.slots) - len(self._closing) + self._inheriting

    def unprovided(self, now: float) -> int:
        """How many more connections it would open for its waiters."""
        first = self.waiters.first
        if first is None or self.paused or self.backing_off(now):
            return 0
        allowed = self.limits.most_after(now - first.since) - len(self.slots)
        return max(min(self.waiters.length - len(self._coming), allowed) - self._inheriting, 0)

    def backing_off(self, now: float) -> bool:
        """While connects fail, try one at a time, with pauses."""
        return self._backoff.delay > 0 and (now < self._backoff.until or len(self._coming) > 0)

    def served_at(self, now: float) -> float:
        return now if self._inheriting or self._coming else self._served_at

    def starving(self, now: float) -> bool:
        first = self.waiters.first
        if first is None or self._inheriting or self._coming:
            return False
        return now >= max(first.since, self._served_at) + min(PATIENCE, self.limits.timeout / 2)

    def give_up(self, slot: Slot, heir: Pool | None) -> None:
        if heir is not None:
            heir._inheriting += 1
        self._close(slot, Reason.GIVEN_UP, heir)

    def serve(self) -> None:
        # Tickets call back in. The loop that is already running will see what they did.
        if not self._serving:
            self._serving = True
            try:
                while self.waiters.first is not None and self._step(self._driver.now()):
                    pass
            finally:
                self._serving = False

    def _step(self, now: float) -> bool:
        """Do one thing for the oldest waiter who has nothing on its way. False if there is nothing to do."""
        coming = [slot.flavor for slot in self._coming]
        freeing = self._inheriting + sum(heir is None for heir in self._closing.values())
        ticket = self.waiters.first
        while ticket is not None:
            slot = self._best_idle(ticket, now)
            if slot is not None and now - slot.since <= self.limits.ping_after:
                self._leave_idle(slot)
                self._grant(ticket, slot, now)
                return True
            if ticket.flavor in coming:
                coming.remove(ticket.flavor)
            elif slot is not None:
                self._leave_idle(slot)
                slot.state = State.PINGING
                self._coming.append(slot)
                self._driver.ping(slot)
                return True
            elif self.paused:
                if self.limits.timeout:
                    break
                self._time_out(ticket, now)
                return True
            elif len(self.slots) < self._most_for(ticket, now) and self._try_to_open(ticket.flavor, now):
                return True
            elif freeing:
                freeing -= 1
            elif self._make_room(self._most_for(ticket, now), now):
                return True
            elif not self.limits.timeout and not self.quota.provisional():
                self._time_out(ticket, now)
                return True
            elif not self.idle:
                break
            ticket = ticket.behind
        return False

    def _most_for(self, ticket: Ticket, now: float) -> int:
        most = self.limits.most_after(now - ticket.since)
        if len(self.slots) + self._inheriting >= most and most < self.limits.most:
            self._wake_by(ticket.since + self.limits.overflow_delay)
        return most

    def _too_large(self) -> bool:
        if len(self.slots) > self.limits.most and len(self.slots) - len(self._closing) > self.limits.most:
            return True
        return self.quota.overdrawn()

    def _try_to_open(self, flavor: bytes, now: float) -> bool:
        if len(self.slots) >= self.limits.most or self.backing_off(now) or not self.quota.take():
            return False
        slot = Slot(flavor)
        self.slots.append(slot)
        self._coming.append(slot)
        self._driver.open(slot)
        self._watch_surplus()
        return True

    def _make_room(self, most: int, now: float) -> bool:
        if self.backing_off(now):
            if now < self._backoff.until:
                self._wake_by(self._backoff.until)
            return False
        if self.idle and (len(self.slots) >= most or self.quota.denied()):
            self._close(self.idle[0], Reason.REPLACED, None)
            return True
        if len(self.slots) + self._inheriting >= most:
            return False
        if self.quota.make_room(self, now):
            return True
        self._wake_by(now + PATIENCE / 2)  # by then it may be starving, and have a better claim
        return False

    def _best_idle(self, ticket: Ticket, now: float) -> Slot | None:
        """The latest idle connection of the right flavor, or an earlier one that matches and needs no ping."""
        if self.limits.round_robin:
            return next((slot for slot in self.idle if slot.flavor == ticket.flavor), None)
        best: Slot | None = None
        top = len(self.idle) - 1
        for index in range(top, -1, -1):
            slot = self.idle[index]
            if best is not None and (now - slot.since > self.limits.ping_after or top - index > AFFINITY_SEARCH):
                break
            if slot.flavor == ticket.flavor:
                if slot.affinity is ticket.affinity:
                    return slot
                if best is None:
                    best = slot
        return best

    def _offer(self, slot: Slot, now: float) -> None:
        first = self.waiters.first
        if first is not None and first.flavor == slot.flavor:
            self._grant(first, slot, now)
            return
        slot.state = State.IDLE
        slot.since = now
        self.idle.append(slot)
        self._wake_by(slot.due_at)
        self._watch_surplus()
        if first is not None:
            self.serve()

    def _watch_idle(self) -> None:
        for slot in self.idle:
            self._wake_by(slot.due_at)
        self._watch_surplus()

    def _watch_surplus(self) -> None:
        if self.idle and self.size > self.limits.least_here:
            grace = OVERFLOW_GRACE if self.size > self.limits.kept_here else math.inf
            self._wake_by(self.idle[0].since + min(grace, self.limits.idle_timeout))

    def _lend(self, slot: Slot, now: float) -> None:
        slot.state = State.LENT
        slot.since = now
        self._served_at = now
        self._lent += 1
        self.most_lent = max(self.most_lent, self._lent)

    def _grant(self, ticket: Ticket, slot: Slot, now: float) -> None:
        self._end_wait(ticket, now)
        self._lend(slot, now)
        ticket.granted(slot)

    def _time_out(self, ticket: Ticket, now: float) -> None:
        error = self._driver.timeout_error(now - ticket.since)
        self._end_wait(ticket, now)
        self.timeouts += 1
        ticket.refused(error)

    def _end_wait(self, ticket: Ticket, now: float) -> None:
        self.waiters.remove(ticket)
        self.waits.add(now - ticket.since)

    def _close(self, slot: Slot, reason: Reason, heir: Pool | None) -> None:
        self._leave_lists(slot)
        slot.state = State.CLOSING
        self._closing[slot] = heir
        self._driver.close(slot, reason)

    def _leave_lists(self, slot: Slot) -> None:
        if slot.state is State.LENT:
            self._lent -= 1
        elif slot.state is State.IDLE:
            self._leave_idle(slot)
        elif slot in self._coming:
            self._coming.remove(slot)

    def _leave_idle(self, slot: Slot) -> None:
        if self.idle[-1] is slot:
            self.idle.pop()
        else:
            self.idle.remove(slot)

    def _wake_by(self, when: float) -> None:
        if when < self._wake_at:
            self._wake_at = when
            self._driver.wake_at(when)
