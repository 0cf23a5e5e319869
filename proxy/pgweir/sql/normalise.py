"""A statement's text as an operator may see it: without literals, parameters' numbers or comments."""

import re
from typing import Final

MAX_READ: Final = 4096  # bytes of a text
MAX_SHOWN: Final = 1024
_TOKEN: Final = re.compile(
    rb"""(?P<space>\s++|--[^\r\n]*+|/\*(?:(?!/\*).)*?\*/)
    |(?P<literal>(?:[benx]|u&)?'(?:[^'\\]|'')*+'|(?P<tag>\$(?:[a-z_\x80-\xff][\w\x80-\xff]*+)?\$)
        .*?(?-i:(?P=tag))|\$\d++|\.?\d(?:e[+-]|[\w.])*+|(?:true|false)(?![\w$\x80-\xff]))
    |(?P<unreadable>(?:[benx]|u&)?'|/\*|\$)
    |"[^"]*+"|[\w\x80-\xff][\w$\x80-\xff]*+|[^"]""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_NEGATIVE: Final = re.compile(rb"(?<=[(,=<>])( ?)-\?")
_LIST: Final = re.compile(rb"\?(?: ?, ?\?)++|(\(\?\))(?: ?, ?\(\?\))++")
# In these places a bare word or a quoted name is a value too.
_BARE_VALUE: Final = re.compile(
    rb"""((?:^|;) ?(?:(?:alter|create)\b[^;]*?\b)?set (?:session |local )?"""
    rb"""(?:time zone\b|(?:"[^"]*+"|[\w$\x80-\xff]++| ?\. ?)++(?: ?to\b| ?=))|\bpassword(?= (?!from\b)[\w"]))"""
    rb"""(?:"[^"]*+"|[^;])*+""",
    re.IGNORECASE,
)


def normalise(source: bytes) -> bytes:
    """`source` ends at its first NUL. Each literal becomes ?, and so does a list of them.

    The text is cut where a literal's end is not in sight, or depends on a client's settings, as with a backslash.
    """
    text, parts, at = source[:MAX_READ].partition(b"\0")[0], [], 0
    while (token := _TOKEN.match(text, at)) is not None and token["unreadable"] is None:
        if token["space"] is None:
            parts.append(token[0] if token["literal"] is None else b"?")
        elif parts and parts[-1] != b" ":
            parts.append(b" ")
        at = token.end()
    shown = _NEGATIVE.sub(rb"\1?", b"".join(parts).rstrip(b"; "))
    shown = _LIST.sub(lambda found: found[1] or b"?", _LIST.sub(lambda found: found[1] or b"?", shown))
    if not shown[:6].lower().startswith((b"select", b"update", b"insert", b"with")) or b";" in shown:
        shown = _BARE_VALUE.sub(rb"\1 ?", shown)
    is_cut = at < len(text) or len(text) == MAX_READ or len(shown) > MAX_SHOWN
    return shown[:MAX_SHOWN] + b" ..." if is_cut else shown
