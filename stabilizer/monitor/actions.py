"""The remedy for each value of ``on_collapse``, and what it needs of the run."""

import os

from ..detect import Detector
from ..loggers.console import log_message
from ..remedies.comeback import Comeback
from ..remedies.remedy import Remedy
from ..remedies.repair import Repair
from ..remedies.rescue import Rescue
from ..remedies.runs import Run
from ..remedies.stop import SaveCheckpoint, Stop
from .options import Options


def choose_remedy(
    options: Options,
    run: Run,
    comeback: Comeback,
    detector: Detector,
    *,
    users_save: SaveCheckpoint | None,
    own_save: SaveCheckpoint,
) -> Remedy:
    folder = os.path.expanduser(options.snapshot_dir) if options.snapshot_dir else None
    if options.on_collapse == "rescue":
        return Rescue(run, comeback, folder)
    if options.on_collapse == "repair":
        return Repair(run, comeback, began_new=lambda: detector.began_new)
    if not options.stops:
        return Remedy()
    if users_save is not None and (folder is None or not callable(users_save)):
        raise ValueError(
            "save_checkpoint must be a function of a path, and needs snapshot_dir for that path."
        )
    if users_save is None and folder is not None and (run.is_split or run.flat or run.obstacle()):
        raise ValueError(
            "Only your training stack can write a checkpoint of this run for snapshot_dir. Pass "
            "save_checkpoint=, a function that writes a sharded one, or leave snapshot_dir out."
        )
    return Stop(users_save or own_save, folder, run.optimizers, log_message)
