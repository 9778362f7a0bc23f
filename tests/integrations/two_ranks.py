"""Run as a script: the scenarios of test_distributed.py in two real processes on loopback."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import stabilizer
from tests.integrations.harness import Module, loader, scripted, trainer
from tests.models import Block, Tiny, batches


def loop(wrap=lambda model: model, share=lambda batch: batch):
    torch.manual_seed(0)
    model = Tiny()
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=2)
    for step, batch in enumerate(batches(3, length=300)):  # long enough for queries to be sampled
        with monitor.watch(step):
            loss = wrapped(share(batch))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step, loss=loss)
    return monitor.latest.loss, {name: vars(stats) for name, stats in monitor.latest.layers.items()}


def fsdp1(model):
    return FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.device("cpu")
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def uneven(rank):
    """Each rank runs another block; later one runs none, and then only one goes non-finite."""
    torch.manual_seed(0)
    model, x = Tiny(), torch.randn(2, 5, 16)
    monitor, seen = stabilizer.AttentionMonitor(model, every_n_steps=1), []
    for step in range(5):
        with monitor.watch(step):
            if step != 1 or rank == 0:
                model.blocks[rank](x * torch.nan if step > 1 and rank == 1 else x)
        monitor.update(step)
        seen.append(list(monitor.latest.layers))
    return seen, [(event.step, event.kind, event.layers) for event in monitor.events]


def lightning_run(action, folder):
    torch.manual_seed(0)
    module, callback = Module(Tiny()), stabilizer.EntropyCallback(2, action, snapshot_dir=folder / action)
    strategy = DDPStrategy(process_group_backend="gloo")
    data = [batch.chunk(2)[dist.get_rank()] for batch in batches(12)]
    with scripted(5, 8):
        fitter = trainer(callback, devices=2, strategy=strategy, use_distributed_sampler=False)
        fitter.fit(module, loader(data))
    return (
        fitter.global_step,
        [event.kind for event in callback.events],
        callback.checkpoint_path,
        module.state_dict(),
    )


def work(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    wrappers = {"ddp": DistributedDataParallel, "fsdp1": fsdp1, "fsdp2": fsdp2}
    results = {name: loop(wrap, lambda batch: batch.chunk(2)[rank]) for name, wrap in wrappers.items()}
    results["uneven"] = uneven(rank)
    results |= {action: lightning_run(action, folder) for action in ("stop", "rescue")}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 2, start_method="fork")
