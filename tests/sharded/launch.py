"""Run a function in several real processes, over gloo or NCCL on loopback."""

import faulthandler
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.integrations.harness import time_to_spare


def on_ranks(count, function, *args, backend="gloo"):
    """Each rank's ``function(folder, *args)``. The folder is shared."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-m", "tests.sharded.launch", folder, str(count), backend]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(count)]


def _work(rank, count, port, folder, backend, function, args):
    faulthandler.dump_traceback_later(500, exit=True)  # ranks that wait for each other for ever
    torch.set_num_threads(1)
    settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    if backend == "nccl":  # It takes two ranks on one GPU only if they seem to be on two machines.
        settings |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        settings |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    os.environ |= {name: str(value) for name, value in settings.items()}
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)
    with time_to_spare():
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(folder, *args)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, count, backend = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    if backend == "gloo":
        os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    call = pickle.loads((folder / "call").read_bytes())
    start = "fork" if backend == "gloo" else "spawn"
    torch.multiprocessing.start_processes(
        _work, (count, port, folder, backend, *call), count, start_method=start
    )
