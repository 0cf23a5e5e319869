"""Reads configuration files with a limit on their size, and reports failures as ConfigError."""

import re
from pathlib import Path
from typing import Final

from pgweir.config.document import ConfigError, ConfigProblem, Origin

MAX_BYTES: Final = 16 << 20


def file_error(path: Path, problem: str, line: int = 0) -> ConfigError:
    return ConfigError([ConfigProblem(Origin(str(path), line), "", problem)])


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}. Check the path and its permissions") from None
    if len(content) > max_bytes:
        raise file_error(path, f"is larger than {max_bytes >> 20} MiB. Check that it is the right file")
    return content


def read_text(path: Path) -> str:
    content = read_bytes(path, MAX_BYTES)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise file_error(path, "has a character that is not UTF-8 text. Save the file as UTF-8", line) from None


def lines_of(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that a password may hold."""
    return re.split(r"\r\n|\r|\n", text)
