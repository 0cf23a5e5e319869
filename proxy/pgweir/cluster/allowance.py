"""Every cap that one pool is under. A connection needs room in them all."""

from typing import cast

from pgweir.cluster.budget import Budget
from pgweir.pool.pool import Pool
from pgweir.pool.quota import Quota
from pgweir.pool.slot import Slot, State
from pgweir.server.login import Login


class Allowance(Quota):
    def __init__(self, server: Budget, *others: Budget) -> None:
        self.server = server
        self.asks_start_time = False  # of the server, at each login
        self.budgets = [server, *others]

    def for_listener(self) -> "Allowance":
        return self

    async def announce(self, slot: Slot, login: Login) -> bool:
        """Whether a connection that has just logged in may be used."""
        return True

    def top_up(self, pool: Pool) -> None:
        pool.top_up()

    def in_the_way(self, pool: Pool) -> list[str]:
        """For a client that has waited in vain."""
        opening = sum(slot.state is State.OPENING for slot in pool.slots)
        return [
            f"{budget.setting} ({budget.limit}) is reached, {budget.used - len(pool.slots)} by other pools"
            for budget in self.reached()
            if len(pool.slots) < pool.limits.most and opening < budget.used
        ]

    def enrol(self, pool: Pool) -> None:
        for budget in self.budgets:
            budget.pools.append(pool)

    def forget(self, pool: Pool) -> None:
        for budget in self.budgets:
            budget.forget(pool)

    def reserve_for_listener(self, listener: object) -> bool:
        if not all(budget.has_room_for_listener() for budget in self.budgets):
            return False
        for budget in self.budgets:
            budget.listeners.add(listener)
        return True

    def forget_listener(self, listener: object) -> None:
        for budget in self.budgets:
            budget.listeners.discard(listener)

    def reached(self) -> list[Budget]:
        return [budget for budget in self.budgets if budget.full()]

    def provisional(self) -> bool:
        return self.full() and all(budget.provisional for budget in self.reached())

    def contended(self) -> bool:
        return any(budget.contended for budget in self.budgets)

    def overdrawn(self) -> bool:
        return any(budget.has_surplus() for budget in self.budgets)

    def full(self) -> bool:
        return any(budget.full() for budget in self.budgets)

    def denied(self) -> bool:
        return self.full()

    def take(self) -> bool:
        return not self.full() and all(budget.take() for budget in self.budgets)

    def give_back(self, heir: Pool | None) -> None:
        for budget in self.budgets:
            budget.free()
        for budget in self.budgets:
            budget.share_out(heir)

    def make_room(self, pool: Pool, now: float) -> bool:
        """Room under one cap is of no use while another stays full, so nothing is closed for that."""
        donors = {budget: budget.donor_for(pool, now) for budget in self.reached()}
        lacking = [budget for budget, donor in donors.items() if donor is None]
        for budget in lacking:
            budget.note_want(pool)
        donor = None if lacking else next(iter(donors.values()), None)
        if donor is not None:
            donor.give_up(donor.idle[0], pool)
        return donor is not None

    def claim(self, pool: Pool, slot: Slot, now: float) -> bool:
        for budget in self.budgets:
            heir = budget.claimant(pool, slot, now, _gains) if budget.contended else None
            if heir is not None:
                pool.give_up(slot, heir)
                return True
        return False


def _gains(heir: Pool, donor: Pool, now: float) -> bool:
    shared = cast(Allowance, donor.quota).budgets
    reached = cast(Allowance, heir.quota).reached()
    return all(budget in shared or budget.donor_for(heir, now) is not None for budget in reached)
