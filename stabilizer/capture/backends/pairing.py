"""Count a kernel and a hand-over of its q and k as one layer.

A model may call ``observe_attention`` beside a kernel that a backend recognises too. So each module call
pairs its hand-overs with its kernels, and only the first of a pair that can be read is reported.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from ...records import AttentionCall
from ..errors import Unmeasurable, failure_reason
from ..listeners import Frame, report, thread, untracked

_HIDES_MORE = (
    "its kernel has a soft cap or sinks, which observe_attention cannot express. Remove that call, as the "
    "kernel is measured without it"
)


@dataclass
class _Unpaired:
    """What one module call has run that still lacks its other half."""

    # The sizes of each one's q and k, and the layer that it was reported as.
    handovers: list[tuple[tuple[int, int], Frame]] = field(default_factory=list)
    kernels: int = 0
    declined: str | None = None  # why the last kernel cannot be read; a handover may yet stand in for it


_unpaired: WeakKeyDictionary[Frame, _Unpaired] = WeakKeyDictionary()


def pair_hand_over(frame: Frame, query: Tensor, key: Tensor) -> bool:
    """Note a hand-over, and return whether to report it: not if its kernel has been reported already."""
    unpaired = _unpaired.setdefault(frame, _Unpaired())
    if unpaired.declined is not None:
        unpaired.declined = None
    elif unpaired.kernels:
        unpaired.kernels -= 1
        return False
    else:
        unpaired.handovers.append(((query.numel(), key.numel()), Frame(frame.module, calls=frame.calls)))
    return True


def report_kernel(frame: Frame, read: Callable[[], AttentionCall]) -> None:
    """Report a kernel's call, unless the model has handed over its q and k already."""
    call, reason = None, None
    try:
        with untracked():
            call = read()
    except Exception as error:
        reason = failure_reason(error)
    if _handed_over(frame, call):
        frame.attended = True
        return
    _report_declined(frame)
    unpaired = _unpaired.setdefault(frame, _Unpaired())
    unpaired.declined = reason
    if call is not None:
        unpaired.kernels += 1
        report(frame, lambda: call)
    elif frame in thread.frames:
        frame.exits.callback(_report_declined, frame)
    else:
        _report_declined(frame)


def _handed_over(frame: Frame, call: AttentionCall | None) -> bool:
    """Take the kernel's handover, if there is one. That of a module further out must have the same sizes."""
    sizes = None if call is None else tuple(x.numel() for x in (call.query, call.key) if x is not None)
    for caller in (frame, *reversed(thread.frames)):
        waiting = _unpaired[caller].handovers if caller in _unpaired else []
        if waiting and (caller is frame or sizes in (None, waiting[0][0])):
            _, reported = waiting.pop(0)
            if call is not None and (call.cap is not None or call.sinks is not None):
                report(reported, partial(_fail, _HIDES_MORE))
            return True
    return False


def _report_declined(frame: Frame) -> None:
    """Report why the frame's last kernel cannot be read, now that no hand-over has stood in for it."""
    unpaired = _unpaired.get(frame)
    if unpaired is None or (reason := unpaired.declined) is None:
        return
    unpaired.declined = None
    report(frame, partial(_fail, reason))


def _fail(reason: str) -> AttentionCall:
    raise Unmeasurable(reason)
