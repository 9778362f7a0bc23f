"""Compiled CPU kernels for the few loops that torch's operations run slowly.

They are optional. Each function returns None if they were not built or cannot take its arguments, and the
caller goes on to the torch code that is the kernel's reference. Call them without gradients.
"""

import ctypes
import functools
import importlib.util
import os
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor, nn

# Raise the number, here and in pyproject.toml, when a signature changes: a checkout may hold an older build.
_MODULE = f"{__name__}._kernels1"
_POINTERS = {"row_sums": 1, "stretch": 3, "advance": 3}  # between a matrix with its shape, and the threads
_LANES, _LEADERS = 8, 12
_MOST_KEYS = 4096  # A lane adds its keys in order, so rounding grows with the length of a row.

_WANTED = os.environ.get("STABILIZER_NATIVE", "")
if _WANTED not in ("", "0", "1"):  # Refused now, and not in the middle of a step.
    raise ValueError(f"STABILIZER_NATIVE is {_WANTED!r}. Set it to 0 to use torch alone, or unset it")


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels, if they are built, wanted and can run on this processor."""
    spec = importlib.util.find_spec(_MODULE)
    if _WANTED == "0" or spec is None or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        kernels = ctypes.CDLL(spec.origin)
    except OSError:  # It was built on another system.
        return None
    for name, pointers in _POINTERS.items():
        getattr(kernels, name).argtypes = [c_void_p, c_int64, c_int64, *[c_void_p] * pointers, c_int]
    return kernels


def row_sums(logits: Tensor) -> Tensor | None:
    """[..., keys] -> [3, ...], the fields of `RowSums`."""
    if not _takes(logits) or logits.shape[-1] > _MOST_KEYS or torch._C._len_torch_dispatch_stack():
        return None
    sums = logits.new_empty(3, *logits.shape[:-1])
    _run("row_sums", logits, sums)
    return sums


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, Tensor] | None:
    """Wᵀu [columns] and its length [1]."""
    if not _takes(matrix, u) or not _fits(matrix, u):
        return None
    product, sigma = u.new_empty(matrix.shape[1]), u.new_empty(1)
    _run("stretch", matrix, u, product, sigma)
    return product, sigma


def advance(matrix: Tensor, u: Tensor, leaders: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The next u [rows], |Wᵀu| [1] and leaders [12, columns]."""
    if not _takes(matrix, u, leaders) or not _fits(matrix, u) or leaders.shape != (_LEADERS, matrix.shape[1]):
        return None
    moved = u.clone(), u.new_empty(1), leaders.clone()
    _run("advance", matrix, *moved)
    return moved


def _takes(*tensors: Tensor) -> bool:
    """Whether these are plain arrays of floats in the host's memory."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    for tensor in tensors:
        plain = tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype is torch.float32
        if not (plain and tensor.is_contiguous() and tensor.data_ptr() and tensor.numel()):
            return False
    return library() is not None


def _fits(matrix: Tensor, u: Tensor) -> bool:
    return matrix.ndim == 2 and u.shape == matrix.shape[:1] and matrix.shape[1] % _LANES == 0


def _run(name: str, matrix: Tensor, *others: Tensor) -> None:
    columns, addresses = matrix.shape[-1], [tensor.data_ptr() for tensor in others]
    kernel = getattr(library(), name)
    if kernel(matrix.data_ptr(), matrix.numel() // columns, columns, *addresses, torch.get_num_threads()):
        raise MemoryError(f"No memory is left for the vectors of a {tuple(matrix.shape)} weight.")
