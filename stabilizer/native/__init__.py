"""Compiled CPU kernels for the few loops that torch's operations run slowly.

They are optional. A function returns None or False if they were not built or cannot take its arguments, and
the caller goes on to the torch code that is the kernel's reference. Autograd does not see them.
"""

import ctypes
import functools
import importlib.util
import os
from ctypes import byref, c_float, c_int, c_int64, c_void_p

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
    if not _takes(logits) or logits.shape[-1] > _MOST_KEYS:
        return None
    sums = logits.new_empty(3, *logits.shape[:-1])
    _run("row_sums", logits, sums.data_ptr())
    return sums


def stretch(matrix: Tensor, u: Tensor) -> tuple[Tensor, float] | None:
    """Wᵀu [columns] and its length."""
    if not _takes(matrix, u) or not _fits(matrix, u):
        return None
    product, length = u.new_empty(matrix.shape[1]), c_float()
    _run("stretch", matrix, u.data_ptr(), product.data_ptr(), byref(length))
    return product, length.value


def advance_(matrix: Tensor, u: Tensor, sigma: Tensor, leaders: Tensor) -> bool:
    """Move u [rows], |Wᵀu| [1] and the leaders [12, columns] on, in place."""
    fits = _fits(matrix, u) and leaders.shape == (_LEADERS, matrix.shape[1])
    if taken := fits and sigma.shape == (1,) and _takes(matrix, u, sigma, leaders):
        _run("advance", matrix, u.data_ptr(), sigma.data_ptr(), leaders.data_ptr())
    return taken


def _takes(*tensors: Tensor) -> bool:
    """Whether these are plain arrays of floats in the host's memory, and nobody is recording operations."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    for tensor in tensors:
        plain = tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype is torch.float32
        if not (plain and tensor.is_contiguous() and tensor.data_ptr() and tensor.numel()):
            return False
    return library() is not None


def _fits(matrix: Tensor, u: Tensor) -> bool:
    shape = matrix.shape
    return len(shape) == 2 and u.shape == shape[:1] and shape[1] % _LANES == 0


def _run(name: str, matrix: Tensor, *pointers: object) -> None:
    kernel, columns = getattr(library(), name), matrix.shape[-1]
    if kernel(matrix.data_ptr(), matrix.numel() // columns, columns, *pointers, torch.get_num_threads()):
        raise MemoryError(f"No memory is left for the vectors of a {tuple(matrix.shape)} weight.")
