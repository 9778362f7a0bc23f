"""Run a function in several real processes, over gloo on loopback."""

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


def on_ranks(count, function, *args):
    """Each rank's ``function(folder, *args)``. The folder is shared."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-m", "tests.sharded.launch", folder, str(count)]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(count)]


def _work(rank, count, port, folder, function, args):
    faulthandler.dump_traceback_later(500, exit=True)  # ranks that wait for each other for ever
    torch.set_num_threads(1)
    settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {name: str(value) for name, value in settings.items()}
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    (folder / f"result-{rank}").write_bytes(pickle.dumps(function(folder, *args)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    call = pickle.loads((folder / "call").read_bytes())
    torch.multiprocessing.start_processes(_work, (count, port, folder, *call), count, start_method="fork")
