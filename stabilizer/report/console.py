"""The "stabilizer" logger, which prints by itself until the application sets up logging."""

import logging
import sys


class _UntilConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            # A progress bar may be part-way through a line.
            print(f"\nstabilizer: {record.getMessage()}", file=sys.stderr)


log = logging.getLogger("stabilizer")
log.addHandler(_UntilConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
