"""Words for the user: the "stabilizer" logger, and warnings. Saying something never raises."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class _UntilConfigured(logging.Handler):
    """Prints by itself until the application sets up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            with suppress(OSError, ValueError):  # stderr is full or closed, or cannot take a σ
                print(f"\nstabilizer: {record.getMessage()}", file=sys.stderr)  # clear of a progress bar


_log = logging.getLogger("stabilizer")
_log.addHandler(_UntilConfigured())
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def log_message(message: str, level: int = logging.WARNING) -> None:
    """Log a message to the "stabilizer" logger, without ever raising."""
    with suppress(Exception):  # the application's own handlers can fail too
        _log.log(level, "%s", message)


class Warnings:
    """Gives each of one run's warnings once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def first_time(self, key: str) -> bool:
        """Tell whether ``key`` is new, and remember it."""
        new = key not in self._said
        self._said.add(key)
        return new

    def warn(self, message: str, *, key: str | None = None) -> None:
        """Warn, unless this ``key`` has been used. The default key is the start of the message."""
        if self.first_time(key or message[:80]):
            try:
                warnings.warn(message, stacklevel=2)
            except Exception:  # warnings are set to raise, or stderr is closed
                log_message(message)

    @contextmanager
    def guard(self, action: str) -> Iterator[None]:
        """Turn an exception in the block into a warning that stabilizer "could not ``action``"."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ or error  # Lightning passes a full disk off as a bad value
            kind = type(cause).__name__
            self.warn(
                f"stabilizer could not {action} ({kind}: {cause}). Training goes on.", key=action + kind
            )
            # A broken writer may raise one object again and again, whose traceback would pin every step.
            error.__traceback__ = cause.__traceback__ = None
