"""The caps on each database's and each user's server connections."""

from collections.abc import Callable

from pgweir.cluster.budget import Budget
from pgweir.config.values import LARGEST


class Caps:
    """A name with no cap has a budget too, so that the count is right if it is given one."""

    def __init__(self, setting: str, limit_of: Callable[[bytes], int]) -> None:
        self._setting = setting
        self._limit_of = limit_of
        self._budgets: dict[bytes, Budget] = {}

    def of(self, name: bytes) -> Budget:
        if name not in self._budgets:
            self._budgets[name] = Budget(self._limit_of(name) or LARGEST, self._setting, name)
        return self._budgets[name]

    def apply(self) -> None:
        for name, budget in list(self._budgets.items()):
            budget.configure(self._limit_of(name) or LARGEST, False)

    def tidy(self) -> None:
        self._budgets = {name: budget for name, budget in self._budgets.items() if budget.pools or budget.used}
