"""PostgreSQL's character encodings: their Python codecs, lead bytes and conversions."""

from typing import Final

CODECS: Final = {
    b"UTF8": "utf-8",
    b"SJIS": "cp932",
    b"SHIFT_JIS_2004": "shift_jis_2004",
    b"BIG5": "cp950",
    b"GBK": "gbk",
    b"GB18030": "gb18030",
    b"UHC": "cp949",
    b"JOHAB": "johab",
    b"EUC_CN": "gb2312",
    b"EUC_JP": "euc_jp",
    b"EUC_JIS_2004": "euc_jis_2004",
    b"EUC_KR": "euc_kr",
    b"KOI8R": "koi8_r",
    b"KOI8U": "koi8_u",
    **{b"LATIN%d" % number: f"latin{number}" for number in range(1, 11)},
    **{b"ISO_8859_%d" % number: f"iso8859_{number}" for number in range(5, 9)},
    **{b"WIN%d" % number: f"cp{number}" for number in [866, 874, *range(1250, 1259)]},
}

_NO_LEADS: Final = bytes(256)
_HIGH_LEADS: Final = bytes(128) + b"\1" * 128
_SJIS_LEADS: Final = _HIGH_LEADS[:0xA1] + bytes(0xE0 - 0xA1) + _HIGH_LEADS[0xE0:]


def lead_bytes(encoding: bytes) -> bytes:
    """A table by byte value: 1 if the next byte belongs to the same character, even if it looks like ASCII."""
    if encoding in (b"SJIS", b"SHIFT_JIS_2004"):
        return _SJIS_LEADS
    return _HIGH_LEADS if encoding in (b"BIG5", b"GBK", b"GB18030", b"UHC", b"JOHAB") else _NO_LEADS


def transcode(text: bytes, source: bytes, target: bytes) -> bytes:
    if source == target or source not in CODECS or target not in CODECS:
        return text
    return text.decode(CODECS[source], "replace").encode(CODECS[target], "replace")


def spellings(name: bytes, encoding: bytes) -> set[bytes]:
    """A name in the server's encoding, as it is spelt in every client encoding that can represent it."""
    if name.isascii() or encoding not in CODECS:
        return {name}
    text = name.decode(CODECS[encoding], "replace")
    encoded = {codec: text.encode(codec, "replace") for codec in CODECS.values()}
    return {name} | {each for codec, each in encoded.items() if each.decode(codec, "replace") == text}


def clip(text: bytes, size: int, encoding: bytes) -> bytes:
    """Truncate to `size` bytes at a character boundary, as PostgreSQL truncates an identifier."""
    codec = CODECS.get(encoding, "latin-1")
    return text[:size].decode(codec, "ignore").encode(codec)


def count_characters(text: bytes, encoding: bytes) -> int:
    return len(text.decode(CODECS.get(encoding, "latin-1"), "replace"))
