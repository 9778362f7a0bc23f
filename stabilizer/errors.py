"""The error that the command line shows as one line instead of a traceback."""


class InputError(ValueError):
    """A problem with the user's files or options. The message names the cause and the remedy."""
