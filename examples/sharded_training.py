"""FSDP2 and tensor parallelism on four processes. The rate jumps, and the monitor limits the updates.

    torchrun --standalone --nproc_per_node 4 examples/sharded_training.py checkpoints

Start it again with the same folder, and it resumes. It uses GPUs if each process can have one.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stabilizer

WIDTH, HEAD_SIZE, LENGTH, STEPS = 64, 16, 32, 120


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(x)
        q, k, v = (w(h).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for w in (self.q, self.k, self.v))
        return x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(256, WIDTH), Block(), Block(), nn.Linear(WIDTH, 256)).to(device)
for block in model[1:3]:
    parallelize_module(
        block, mesh["tp"], {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    )
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)  # its weights are on two meshes
monitor = stabilizer.AttentionMonitor(model, optimizer=optimizer, on_collapse="repair")

folder, first = Path(sys.argv[1]), 0
if saved := max(folder.glob("*/monitor.pt"), default=None):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=saved.parent)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    monitor.load_state_dict(torch.load(saved, "cpu"))
    first = int(saved.parent.name) + 1

text = torch.tensor(list(Path(os.__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
for step in range(first, STEPS + 1):
    optimizer.param_groups[0]["lr"] = 0.003 if step < 40 else 0.3
    rows = torch.randint(len(text), (16,), generator=torch.Generator().manual_seed(step))
    batch = text[rows].chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()].to(device)
    with monitor.watch(step):
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    monitor.update(step, loss=loss)
    if monitor.should_stop:
        break
    if step % 20 == 0:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"{step:06}")
        if dist.get_rank() == 0:  # the monitor's state is the same on every rank
            torch.save(monitor.state_dict(), folder / f"{step:06}" / "monitor.pt")
            print(f"step {step}: loss {monitor.latest.loss:.6f}", flush=True)
dist.destroy_process_group()
