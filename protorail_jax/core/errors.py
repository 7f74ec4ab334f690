"""The errors that users are meant to see."""


class InputError(ValueError):
    """Bad data or a bad setting. The message names the file, the place and the remedy."""


class UnsafeError(InputError):
    """An output was withheld, since it would be unsafe to apply. In Python, `strict=True` raises it."""
