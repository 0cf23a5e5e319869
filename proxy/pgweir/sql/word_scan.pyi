"""The interface of the C extension in word_scan.c."""

def last_candidate(data: bytes, start: int, end: int, folded: bytes, buckets: bytes, longest: int, /) -> int:
    """The position after the byte that ends the last word which `KeywordFilter` could match, or else `start`.

    Such a word has its bucket set, is longer than `longest`, or is followed by an ampersand.
    """
