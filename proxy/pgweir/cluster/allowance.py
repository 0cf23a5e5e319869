"""Every cap that one pool is under. A connection needs room in them all."""

from typing import cast

from pgweir.cluster.budget import Budget
from pgweir.pool.pool import Pool
from pgweir.pool.quota import Quota
from pgweir.pool.slot import Slot


class Allowance(Quota):
    def __init__(self, server: Budget, *others: Budget) -> None:
        self.server = server
        self.budgets = [server, *others]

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
        return all(budget.provisional for budget in self.reached())

    def contended(self) -> bool:
        return any(budget.contended for budget in self.budgets)

    def overdrawn(self) -> bool:
        return any(budget.has_surplus() for budget in self.budgets)

    def full(self) -> bool:
        return any(budget.full() for budget in self.budgets)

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

    def claimant(self, pool: Pool, slot: Slot, now: float) -> Pool | None:
        for budget in self.budgets:
            heir = budget.claimant(pool, slot, now, _gains) if budget.contended else None
            if heir is not None:
                return heir
        return None


def _gains(heir: Pool, donor: Pool, now: float) -> bool:
    shared = cast(Allowance, donor.quota).budgets
    reached = cast(Allowance, heir.quota).reached()
    return all(budget in shared or budget.donor_for(heir, now) is not None for budget in reached)
