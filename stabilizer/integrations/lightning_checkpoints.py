"""Lightning's checkpoints: writing those of "stop", and keeping the user's last good one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..loggers.console import Warnings
from ..monitor import AttentionMonitor
from .last_good import LastGoodCheckpoint
from .wrapping import wrapped_method

_KEEP = "keep the last good checkpoint"


def save_checkpoint(trainer: Any, path: str) -> None:
    """Write one for "stop". It is none of the user's, so it goes past `keeping_last_good`."""
    try:
        type(trainer).save_checkpoint(trainer, path)
    except Exception:
        trainer.strategy.barrier()  # the ranks that did not fail wait at the one that ends save_checkpoint
        raise
    _finish_writing(trainer)


def skip_next_checkpoint(trainer: Any) -> None:
    """A ``ModelCheckpoint`` saves as a run ends, unless it believes that it has saved at this step."""
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "_last_global_step_saved"):
            callback._last_global_step_saved = trainer.global_step
            callback._last_checkpoint_saved = callback._last_checkpoint_saved or callback.last_model_path


@contextmanager
def keeping_last_good(trainer: Any, monitor: AttentionMonitor, warnings: Warnings) -> Iterator[None]:
    """Watch the trainer's saves until training ends. Every rank must enter it."""
    last_good = LastGoodCheckpoint()

    def protect_from(path: str) -> None:
        if trainer.is_global_zero:
            with warnings.guard(_KEEP):
                _finish_writing(trainer)
                last_good.before_bad_save(path)

    def note(path: str) -> None:
        if trainer.is_global_zero:
            with warnings.guard(_KEEP):
                last_good.after_good_save(path, trainer.global_step)

    def save(original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not (good := last_good.is_good(monitor)):
            protect_from(os.fspath(filepath))
            trainer.strategy.barrier()  # other ranks may write shards into the same folder
        original(filepath, *args, **kwargs)
        if good:
            note(os.fspath(filepath))

    if trainer.ckpt_path is not None and last_good.is_good(monitor):
        note(os.fspath(trainer.ckpt_path))
    with wrapped_method(trainer, "save_checkpoint", save):
        yield
    # Checkpoint callbacks come last, so they may yet write last.ckpt.
    ending = "save_on_exception" if trainer.interrupted else "save_last"
    late = [one for one in trainer.checkpoint_callbacks if getattr(one, ending, False)]
    if late and not last_good.is_good(monitor):
        for path in filter(None, (callback.last_model_path for callback in late)):
            protect_from(path)
    with warnings.guard(_KEEP):
        last_good.close()


def _finish_writing(trainer: Any) -> None:
    """Wait for an ``AsyncCheckpointIO``, which starts its thread again at the next save."""
    plugin = getattr(trainer.strategy, "_checkpoint_io", None)  # the public name raises under FSDP
    if type(plugin).__name__ == "AsyncCheckpointIO":
        plugin.teardown()  # type: ignore[union-attr]
