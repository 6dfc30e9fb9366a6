"""The error that a user can fix."""


class InputError(ValueError):
    """A bad option, variable or file. The message names the cause and the way out; commands exit 2."""
