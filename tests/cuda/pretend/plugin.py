"""A pretend CUDA device for torch's CPU build. Load it before torch: ``pytest -p tests.cuda.pretend.plugin``.

It has host memory and CPU kernels, but CUDA's dispatch keys, autocast rules and autograd thread. It refuses
a mix of devices, and honours ``set_sync_debug_mode``. It has no fused attention, Inductor, Triton or NCCL.
"""

import ctypes
import os
import subprocess
import zlib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """Compile it with g++, once for each source and version of torch, and return the library's path."""
    home = Path(find_spec("torch").origin).parent
    key = zlib.crc32(SOURCE.read_bytes() + f"{home} {version('torch')}".encode())
    library = SOURCE.parent / "__pycache__" / f"device-{key:08x}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        linked = ["-ltorch_cpu", "-lc10", f"-Wl,-rpath,{home}/lib"]
        subprocess.run(["g++", SOURCE, *flags, *linked, "-o", partial], check=True)
        partial.rename(library)
    return library


def install():
    library = ctypes.CDLL(build(), ctypes.RTLD_GLOBAL)

    import torch
    import torch._dynamo.trace_rules

    def set_sync_debug_mode(mode):
        ctypes.c_int.in_dll(library, "sync_debug_mode").value = ["default", "warn", "error"].index(mode)

    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # while it still finds the real functions
    answers = {
        **dict.fromkeys(["_lazy_init", "synchronize", "set_device", "empty_cache", "manual_seed_all"]),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": "pretend",
        "get_device_capability": (9, 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.UntypedStorage.clone = lambda self: (
        torch.empty(0, dtype=torch.uint8, device=self.device).set_(self).clone().untyped_storage()
    )
    torch.cuda.set_sync_debug_mode = set_sync_debug_mode
    torch._C._cuda_clearCublasWorkspaces = lambda: None


install()
