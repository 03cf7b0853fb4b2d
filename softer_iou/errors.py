"""The error that stands for a user's mistake."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it and exit with status 2."""
