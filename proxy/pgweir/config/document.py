"""Settings before validation, with the place where each was written, and the errors that point to those places."""

from dataclasses import dataclass, field
from typing import Any

from pgweir.config.url import redact

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, order=True)
class Origin:
    """Where a setting was written."""

    source: str  # a file, a flag or a variable
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


@dataclass(frozen=True, order=True)
class ConfigProblem:
    """One error or remark about a setting."""

    origin: Origin
    key: str
    text: str  # what is wrong, then what to do

    def __str__(self) -> str:
        return redact(": ".join(filter(None, [str(self.origin), self.key, self.text]))) + "."


class ConfigError(Exception):
    """An invalid configuration, with all the problems that were found in it."""

    def __init__(self, problems: list[ConfigProblem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))

    def __reduce__(self) -> tuple[object, ...]:
        return ConfigError, (self.problems,)


@dataclass
class Document:
    """The raw settings in the layout of the model, whatever format they were read from."""

    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, Origin] = field(default_factory=dict)
    problems: list[ConfigProblem] = field(default_factory=list)
    unreadable: set[KeyPath] = field(default_factory=set)  # already reported, so validation errors are left out
    source_keys: dict[KeyPath, str] = field(default_factory=dict)  # the ini file's own key for a setting
    remarks: list[ConfigProblem] = field(default_factory=list)  # about keys that have no effect; not errors
    warnings: list[ConfigProblem] = field(default_factory=list)  # about what cannot be done as it is written

    def report(self, path: KeyPath, problem: str, origin: Origin | None = None) -> None:
        """Record a problem, by default at the origin of `path` or of its nearest parent that has one."""
        nearest = path
        while nearest and nearest not in self.origins:
            nearest = nearest[:-1]
        origin = origin or self.origins[nearest]
        key = self.source_keys.get(nearest) or ".".join(map(str, path))
        self.problems.append(ConfigProblem(origin, key if origin.line else "", problem))
