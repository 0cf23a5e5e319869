"""Every cap that one pool is under. A connection needs room in them all."""

from typing import cast

from pgweir.limits.cap import Cap
from pgweir.pool.permits import Permits
from pgweir.pool.pool import Pool
from pgweir.pool.slot import Slot, SlotState
from pgweir.server.login import ServerLogin


class PoolPermits(Permits):
    def __init__(self, server: Cap, *others: Cap) -> None:
        self.server = server
        self.asks_start_time = False  # of the server, at each login
        self.caps = [server, *others]

    def for_listener(self) -> "PoolPermits":
        return self

    async def announce(self, slot: Slot, login: ServerLogin) -> bool:
        """Whether a connection that has just logged in may be used."""
        return True

    def top_up(self, pool: Pool) -> None:
        pool.top_up()

    def in_the_way(self, pool: Pool) -> list[str]:
        """For a client that has waited in vain."""
        opening = sum(slot.state is SlotState.OPENING for slot in pool.slots)
        return [
            f"{cap.setting} ({cap.limit}) is reached, {cap.used - len(pool.slots)} by other pools"
            for cap in self.reached()
            if len(pool.slots) < pool.limits.max_size and opening < cap.used
        ]

    def enrol(self, pool: Pool) -> None:
        for cap in self.caps:
            cap.pools.append(pool)

    def forget(self, pool: Pool) -> None:
        for cap in self.caps:
            cap.forget(pool)

    def reserve_for_listener(self, listener: object) -> bool:
        if not all(cap.has_room_for_listener() for cap in self.caps):
            return False
        for cap in self.caps:
            cap.listeners.add(listener)
        return True

    def forget_listener(self, listener: object) -> None:
        for cap in self.caps:
            cap.listeners.discard(listener)

    def reached(self) -> list[Cap]:
        return [cap for cap in self.caps if cap.full()]

    def provisional(self) -> bool:
        return self.full() and all(cap.provisional for cap in self.reached())

    def contended(self) -> bool:
        return any(cap.contended for cap in self.caps)

    def overdrawn(self) -> bool:
        return any(cap.has_surplus() for cap in self.caps)

    def full(self) -> bool:
        return any(cap.full() for cap in self.caps)

    def denied(self) -> bool:
        return self.full()

    def acquire(self) -> bool:
        return not self.full() and all(cap.take() for cap in self.caps)

    def release(self, beneficiary: Pool | None) -> None:
        for cap in self.caps:
            cap.free()
        for cap in self.caps:
            cap.share_out(beneficiary)

    def make_room(self, pool: Pool, now: float) -> bool:
        """Room under one cap is of no use while another stays full, so nothing is closed for that."""
        donors = {cap: cap.donor_for(pool, now) for cap in self.reached()}
        lacking = [cap for cap, donor in donors.items() if donor is None]
        for cap in lacking:
            cap.note_want(pool)
        donor = None if lacking else next(iter(donors.values()), None)
        if donor is not None:
            donor.give_up(donor.idle[0], pool)
        return donor is not None

    def claim(self, pool: Pool, slot: Slot, now: float) -> bool:
        for cap in self.caps:
            beneficiary = cap.claimant(pool, slot, now, _gains) if cap.contended else None
            if beneficiary is not None:
                pool.give_up(slot, beneficiary)
                return True
        return False


def _gains(beneficiary: Pool, donor: Pool, now: float) -> bool:
    shared = cast(PoolPermits, donor.permits).caps
    reached = cast(PoolPermits, beneficiary.permits).reached()
    return all(cap in shared or cap.donor_for(beneficiary, now) is not None for cap in reached)
