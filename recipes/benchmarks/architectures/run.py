"""Checking each architecture in a process of its own, and counting the verdicts.

The processes are forked from a server that has imported the libraries, so each starts in milliseconds. One
that crashes, hangs or asks for too much memory costs only its own verdict.
"""

import multiprocessing
import os
import warnings
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import torch

from .checking import TOLERANCE, Result, check

VERDICTS = ("right", "declined", "wrong", "no attention", "not built")
_MAX_MEMORY = 4 * 2**30  # bytes of data for one model, with the libraries


def check_in_subprocess(name: str, *, seconds: float, work: Callable[..., Result] = check) -> Result:
    """Check one architecture in a process of its own, which may be silent for at most ``seconds``."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preload"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(work, name, theirs), daemon=True)
    process.start()
    theirs.close()
    verdict = "not built"
    try:
        while ours.poll(seconds):
            message: Result | str = ours.recv()
            if not isinstance(message, str):
                return message
            verdict = message
        return {"verdict": verdict, "reason": f"it took more than {seconds:g} seconds"}
    except EOFError:
        return {"verdict": verdict, "reason": "its process died"}
    finally:
        process.kill()
        process.join()
        ours.close()


def _work(work: Callable[..., Result], name: str, pipe: Connection) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pipe.send(work(name, on_stage=pipe.send))


def summarize(results: dict[str, Result]) -> dict[str, Any]:
    """Count the verdicts by library, and return the summary."""
    libraries = sorted({name.partition("/")[0] for name in results})

    def counts(prefix: str) -> dict[str, int]:
        found = Counter(result["verdict"] for name, result in results.items() if name.startswith(prefix))
        return {verdict: found[verdict] for verdict in VERDICTS}

    def count_by(verdict: str, field: str) -> dict[str, int]:
        return dict(Counter(r[field] for r in results.values() if r["verdict"] == verdict).most_common())

    return {
        "versions": {library: version(library) for library in ("torch", *libraries)},
        "tolerance": TOLERANCE,
        "counts": {**{library: counts(library) for library in libraries}, "all": counts("")},
        "right_by_check": count_by("right", "check"),
        "declined_by_reason": count_by("declined", "reason"),
        "architectures": dict(sorted(results.items())),
    }
