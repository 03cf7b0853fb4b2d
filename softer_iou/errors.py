"""The error that stands for a user's mistake, and the safe showing of a user's text."""

import re

# Control characters but tab and newline, marks that reorder text, and bytes that could not be decoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it and exit with status 2."""


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal written out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
