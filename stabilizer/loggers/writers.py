"""Samples and events to the loggers that the user has. Each fails alone, and is tried again later."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..distributed import is_first_rank
from ..records import Event, Sample
from .console import Warnings
from .scalars import event_marks, log_ids, scalars


class Writers:
    """Sends samples and events to every logger in ``writer``, the argument of ``AttentionMonitor``."""

    def __init__(self, writer: Any, warnings: Warnings, *, per_head: bool) -> None:
        self._warnings, self._per_head = warnings, per_head
        self._functions: list[Any] = []
        self._tensorboards: list[Any] = []
        for one in writer if isinstance(writer, list | tuple) else [writer]:
            if one is not None:
                self._add(one)

    def write(self, step: int, events: Sequence[Event], sample: Sample | None = None) -> None:
        """Log a step's events, and its sample if it has one. A logger that fails only gives a warning."""
        if not self._functions and not self._tensorboards:
            return
        values = event_marks(events)
        if sample is not None:
            values = log_ids(sample) | values | scalars(sample, per_head=self._per_head)
        for function in self._functions if values else ():
            with self._warnings.guard("log its scalars"):
                function(dict(values), step=step)
        for board in self._tensorboards:
            with self._warnings.guard("write to TensorBoard"):
                board.write(step, values, events, sample)

    def flush(self) -> None:
        """Write TensorBoard's pending records to disk."""
        for board in self._tensorboards:
            with self._warnings.guard("write to TensorBoard"):
                board.flush()

    def _add(self, writer: Any) -> None:
        summary_writer = hasattr(writer, "add_scalar")
        if not (summary_writer or hasattr(writer, "log_metrics") or callable(writer)):
            raise TypeError(
                "writer must be a SummaryWriter, a Lightning logger, a function called as "
                f"writer(values, step=step) such as wandb.log, or a list of these, not {type(writer)}."
            )
        if not summary_writer and not is_first_rank():  # all ranks have the same numbers
            return
        if summary_writer or any(cls.__name__ == "TensorBoardLogger" for cls in type(writer).__mro__):
            from .tensorboard import TensorBoardWriter  # brings in Pillow

            self._tensorboards.append(TensorBoardWriter(writer))
        else:
            self._functions.append(
                partial(_log_metrics, writer) if hasattr(writer, "log_metrics") else writer
            )


def _log_metrics(logger: Any, values: dict[str, float], *, step: int) -> None:
    logger.log_metrics(values, step=step)
    if hasattr(logger, "save"):  # as Lightning's Trainer does; a CSVLogger writes nothing until then
        logger.save()
