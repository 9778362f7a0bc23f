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
    """Write a checkpoint for "stop". It is none of the user's, so it goes past `keeping_last_good`."""
    try:
        type(trainer).save_checkpoint(trainer, path)
    except Exception:
        trainer.strategy.barrier()  # the ranks that did not fail wait at the one that ends save_checkpoint
        raise
    _finish_writing(trainer)


def skip_next_checkpoint(trainer: Any) -> None:
    """Keep each ``ModelCheckpoint`` from saving as the run ends, by telling it that it has just saved."""
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "_last_global_step_saved"):
            callback._last_global_step_saved = trainer.global_step
            callback._last_checkpoint_saved = callback._last_checkpoint_saved or callback.last_model_path


@contextmanager
def keeping_last_good(trainer: Any, monitor: AttentionMonitor, warnings: Warnings) -> Iterator[None]:
    """Watch the trainer's saves until training ends. Every rank must enter it."""
    # By `weights_only`, since a checkpoint without the optimizer is no substitute for one with it.
    keepers = {False: LastGoodCheckpoint(), True: LastGoodCheckpoint()}

    def protect_from(path: str, *, weights_only: bool) -> None:
        if trainer.is_global_zero:
            with warnings.guard(_KEEP):
                _finish_writing(trainer)
                keepers[weights_only].before_bad_save(path)

    def note(path: str, *, weights_only: bool) -> None:
        if trainer.is_global_zero:
            with warnings.guard(_KEEP):
                keepers[weights_only].after_good_save(path, trainer.global_step)

    def save(
        original: Callable[..., None], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if not (is_good := keepers[bool(weights_only)].is_good(monitor)):
            protect_from(os.fspath(filepath), weights_only=bool(weights_only))
            trainer.strategy.barrier()  # other ranks may write shards into the same folder
        original(filepath, weights_only, *args, **kwargs)
        if is_good:
            note(os.fspath(filepath), weights_only=bool(weights_only))

    if trainer.ckpt_path is not None and keepers[False].is_good(monitor):
        note(os.fspath(trainer.ckpt_path), weights_only=False)
    with wrapped_method(trainer, "save_checkpoint", save):
        yield
    # Checkpoint callbacks come last, so they may yet write over one of their files.
    for callback in (one for one in trainer.checkpoint_callbacks if _will_still_save(one, trainer)):
        if not keepers[callback.save_weights_only].is_good(monitor):
            paths = [callback.last_model_path, callback.best_model_path if trainer.interrupted else ""]
            for path in filter(None, paths):
                protect_from(path, weights_only=callback.save_weights_only)
    with warnings.guard(_KEEP):
        for keeper in keepers.values():
            keeper.close()


def _will_still_save(callback: Any, trainer: Any) -> bool:
    """Return whether a ``ModelCheckpoint`` will save once more, now that training has ended."""
    if not hasattr(callback, "_last_global_step_saved"):
        return False
    if trainer.interrupted:
        return bool(callback.save_on_exception and callback._last_global_step_saved != trainer.global_step)
    return bool(callback.save_last and not callback._last_checkpoint_saved)


def _finish_writing(trainer: Any) -> None:
    """Wait for an ``AsyncCheckpointIO``, which starts its thread again at the next save."""
    plugin = getattr(trainer.strategy, "_checkpoint_io", None)  # the public name raises under FSDP
    if type(plugin).__name__ == "AsyncCheckpointIO":
        plugin.teardown()  # type: ignore[union-attr]
