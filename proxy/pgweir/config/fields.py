"""The base of the settings model: how a section declares its fields, and validates raw settings against them."""

import inspect
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple, Self, get_args, get_origin

from pgweir.config.document import KeyPath
from pgweir.config.values import Syntax, as_text

_REQUIRED: Final = object()


class Fault(Enum):
    """The ways in which raw settings can fail to fit a section."""

    BAD_VALUE = auto()
    UNKNOWN_KEY = auto()
    MISSING = auto()
    NOT_A_MAPPING = auto()


class Mistake(NamedTuple):
    """One place where raw settings do not fit."""

    fault: Fault
    path: KeyPath
    given: object = None  # may be a secret
    problem: str = ""  # the parser's words, for a bad value

    def __repr__(self) -> str:
        return f"{self.fault.name} at {self.path}"


class InvalidSettingsError(Exception):
    """Raw settings do not fit a section. It has every mistake, and not only the first."""

    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__(mistakes)
        self.mistakes = mistakes


class Field:
    """One setting. Its annotation is a type from `values`, a section, or a dict of sections, and may allow None."""

    # Set by `annotate`. A field has either a syntax or a section.
    type: Any
    nullable: bool
    syntax: Syntax | None = None
    section: "type[Section] | None" = None

    def __init__(self, description: str, default: object, secret: bool) -> None:
        self.description = description
        self.default = default  # as it would be written in a file
        self.secret = secret

    def annotate(self, annotation: Any) -> None:
        self.nullable = NoneType in get_args(annotation)
        self.type = get_args(annotation)[0] if self.nullable else annotation
        if get_origin(self.type) is Annotated:
            self.type, self.syntax = get_args(self.type)
        else:
            self.section = get_args(self.type)[1] if self.is_named else self.type

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED

    @property
    def is_named(self) -> bool:
        """Whether it holds sections by name."""
        return get_origin(self.type) is dict

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    def read_default(self) -> object:
        return self.read(self.default, (), []) if self.section else self._parsed_default

    @cached_property
    def _parsed_default(self) -> object:
        return None if self.nullable else self._parse(self.default)

    def read(self, given: object, path: KeyPath, mistakes: list[Mistake]) -> object:
        """The value of `given`. It means nothing if a mistake has been added."""
        if given is None and self.nullable:
            return None
        if self.section is None:
            try:
                return self._parse(given)
            except ValueError as error:
                mistakes.append(Mistake(Fault.BAD_VALUE, path, given, str(error)))
        elif not self.is_named:
            return _read_section(self.section, given, path, mistakes)
        elif isinstance(given, dict):
            return {name: _read_section(self.section, each, (*path, name), mistakes) for name, each in given.items()}
        else:
            mistakes.append(Mistake(Fault.NOT_A_MAPPING, path, given))
        return None

    def _parse(self, given: object) -> object:
        assert self.syntax is not None
        value = self.syntax.parse(given)
        if (choices := self.choices) and value not in choices:
            *others, last = map(repr, choices)
            raise ValueError(f"not one of the choices. Write {', '.join(others)} or {last}")
        return value


def field(*, description: str, default: object = _REQUIRED, secret: bool = False) -> Any:
    """Declare a setting. Its default is parsed like any value. The value of a `secret` one is never shown."""
    return Field(description, default, secret)


class Section:
    """The base of all parts of the model. A subclass's docstring is published in the JSON Schema."""

    fields: ClassVar[dict[str, Field]] = {}
    given_keys: frozenset[str]  # the settings that were not left to their defaults

    def __init_subclass__(cls) -> None:
        cls.fields = dict(cls.fields)
        for name, annotation in inspect.get_annotations(cls).items():
            cls.fields[name] = getattr(cls, name)
            cls.fields[name].annotate(annotation)
            delattr(cls, name)

    def __init__(self, /, **given: object) -> None:
        """Validate raw settings. Raises InvalidSettingsError."""
        mistakes = [Mistake(Fault.UNKNOWN_KEY, (key,), given[key]) for key in given if key not in self.fields]
        for key, each in self.fields.items():
            if key in given:
                setattr(self, key, each.read(given[key], (key,), mistakes))
            elif each.is_required:
                mistakes.append(Mistake(Fault.MISSING, (key,)))
            else:
                setattr(self, key, each.read_default())
        if mistakes:
            raise InvalidSettingsError(mistakes)
        self.given_keys = frozenset(given)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and list(self.items()) == list(other.items())

    __hash__ = None  # type: ignore[assignment]

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((key, getattr(self, key)) for key in self.fields)

    def replaced(self, /, **parsed: object) -> Self:
        """A copy with some other values, which are not validated."""
        copy = object.__new__(type(self))
        vars(copy).update(self.items(), **parsed, given_keys=self.given_keys.union(parsed))
        return copy

    def shown(self, key: str) -> str:
        """A setting's value as text, or "(set)" if it may hold a secret."""
        value = getattr(self, key)
        return "(set)" if self.fields[key].secret and value is not None else as_text(value)


def _read_section(section: Callable[..., Section], given: object, path: KeyPath, mistakes: list[Mistake]) -> object:
    if not isinstance(given, dict):
        mistakes.append(Mistake(Fault.NOT_A_MAPPING, path, given))
        return None
    try:
        return section(**given)
    except InvalidSettingsError as error:
        mistakes += [each._replace(path=path + each.path) for each in error.mistakes]
        return None
