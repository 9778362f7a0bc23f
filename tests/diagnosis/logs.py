"""Event files as the monitor writes them, made without training."""

import torch
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.loggers.scalars import LOG_ID, RESUMED_LOG_ID, scalars
from stabilizer.loggers.tensorboard import TensorBoardWriter
from stabilizer.records import Event, LayerStats, Sample

LAYERS = ("blocks.1", "blocks.12")


def log(
    folder, steps, entropy=lambda step: 0.5, *, events=(), layers=LAYERS, board=True, heads=False, ids=()
):
    """Write what the monitor would, with events as (step, kind, message, *layers).

    ``ids`` are the log's own and that of the log which it resumes. Earlier releases wrote none.
    """
    with SummaryWriter(str(folder)) as writer:
        text = TensorBoardWriter(writer)
        if board:
            text.write(0, {}, [], None)
        for tag, value in zip((LOG_ID, RESUMED_LOG_ID), ids, strict=False):
            writer.add_scalar(tag, value, steps[0])
        for step in steps:
            value = torch.tensor([entropy(step)])
            stats = LayerStats(3 * value, value, (3 * value).exp(), 5 / value**2, torch.tensor([0.3]))
            for tag, scalar in scalars(
                Sample(step, dict.fromkeys(layers, stats), 2.0, 0.01), per_head=heads
            ).items():
                writer.add_scalar(tag, scalar, step)
            for _, kind, message, *named in (event for event in events if event[0] == step):
                text.write(step, {}, [Event(step, kind, tuple(named), message)], None)


def falling(step):
    return max(0.02, 1 - step / 250)


def only(folder):
    (verdict,) = findings = stabilizer.diagnose(folder)
    return findings.logs[0], verdict


def damage(folder, share):
    """Flip one byte, that far into the only file."""
    (path,) = folder.iterdir()
    raw = bytearray(path.read_bytes())
    raw[int(share * len(raw))] ^= 255
    path.write_bytes(raw)
