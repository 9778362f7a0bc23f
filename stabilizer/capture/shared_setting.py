"""Hold a process-wide setting for as long as any block needs it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedSetting:
    """A process-wide setting that overlapping blocks share. They may end in any order."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self.users = 0
        self._setting, self._undo = setting, ExitStack()

    def __enter__(self) -> None:
        if not self.users:
            self._undo.enter_context(self._setting())
        self.users += 1

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        if not self.users:
            self._undo.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Undo the setting inside the block, whoever needs it."""
        self._undo.close()
        try:
            yield
        finally:
            self._undo.close()  # another thread may have been here meanwhile
            if self.users:
                self._undo.enter_context(self._setting())
