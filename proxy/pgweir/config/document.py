"""Settings as they were written, each with the place that it came from."""

from dataclasses import dataclass, field
from typing import Any

from pgweir.config.url import redact

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, order=True)
class Origin:
    source: str  # a file, a flag or a variable
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


@dataclass(frozen=True, order=True)
class ConfigProblem:
    origin: Origin
    key: str
    text: str  # what is wrong, then what to do

    def __str__(self) -> str:
        return redact(": ".join(filter(None, [str(self.origin), self.key, self.text]))) + "."


class ConfigError(Exception):
    def __init__(self, problems: list[ConfigProblem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))

    def __reduce__(self) -> tuple[object, ...]:
        return ConfigError, (self.problems,)


@dataclass
class Document:
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, Origin] = field(default_factory=dict)
    problems: list[ConfigProblem] = field(default_factory=list)
    unreadable: set[KeyPath] = field(default_factory=set)  # already reported, so not worth validating
    source_keys: dict[KeyPath, str] = field(default_factory=dict)  # where the file has another name for a setting
    remarks: list[ConfigProblem] = field(default_factory=list)  # on what it holds to no effect

    def report(self, path: KeyPath, problem: str, origin: Origin | None = None) -> None:
        nearest = path
        while nearest and nearest not in self.origins:
            nearest = nearest[:-1]
        origin = origin or self.origins[nearest]
        key = self.source_keys.get(nearest) or ".".join(map(str, path))
        self.problems.append(ConfigProblem(origin, key if origin.line else "", problem))
