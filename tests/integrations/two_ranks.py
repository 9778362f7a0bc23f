"""Run as a script: the scenarios of test_distributed.py in two real processes on loopback."""

import faulthandler
import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import stabilizer
from stabilizer.detect import Detector
from tests.integrations.harness import NO_LIMIT, Module, harmed, loader, scripted, time_to_spare, trainer
from tests.integrations.loops import ONSET, Run
from tests.models import Block, Tiny, batches

COMPILED = ["ddp, whole", "ddp, function", "blocks, fsdp2", "fsdp2, whole", "fsdp2, function"]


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


def compiled(rank, how, *, watched):
    """The weights, the graphs compiled, and the last sample."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, graphs = Tiny(), counters["stats"]["unique_graphs"]
    model.register_buffer("something", torch.zeros(1))  # which DDP broadcasts in each forward pass
    if how == "blocks, fsdp2":
        for block in model.blocks:
            block.compile(backend="aot_eager")
        run = fsdp2(model)
    else:
        wrapped = fsdp2(model) if "fsdp2" in how else DistributedDataParallel(model)
        run = torch.compile((lambda x: wrapped(x)) if "function" in how else wrapped, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=2) if watched else mock.MagicMock()
    for step, batch in enumerate(batches(3, length=300)):
        with monitor.watch(step):
            run(batch.chunk(2)[rank]).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step)
    weights = [p.full_tensor() if "fsdp2" in how else p for p in model.parameters()]
    layers = {name: vars(stats) for name, stats in monitor.latest.layers.items()} if watched else None
    return weights, counters["stats"]["unique_graphs"] - graphs, layers


def uneven(rank):
    """Each rank runs another block; later one runs none, and then only one goes non-finite."""
    torch.manual_seed(0)
    model, x = Tiny(), torch.randn(2, 5, 16)
    monitor, seen = stabilizer.AttentionMonitor(model, every_n_steps=1), []
    for step in range(12):  # NaN attention with finite weights has to last for ten steps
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
    with scripted(5, 8), time_to_spare():
        fitter = trainer(callback, devices=2, strategy=strategy, use_distributed_sampler=False)
        fitter.fit(module, loader(data))
    return (
        fitter.global_step,
        [event.kind for event in callback.events],
        callback.checkpoint_path,
        module.state_dict(),
    )


def plain_run(options, spoil=lambda run, done: None):
    """Under DDP, with the real detector. Returns what each rank must agree on, and what only one does."""
    heard, written, raised = [], [], False
    run = Run(
        None, options | NO_LIMIT | {"on_event": heard.append}, before_step=lambda done: spoil(run, done)
    )
    model = DistributedDataParallel(run.net)
    try:
        with mock.patch.object(Detector, "health", harmed):
            run.wrapped(
                model, run.optimizer, torch.Tensor.backward, lambda v, step: written.append(step), None
            )
    except stabilizer.CollapseError:
        raised = True
    said = run.watcher.events[-1].message
    return (run.kinds, len(run.rates), raised, run.net.state_dict()), (len(heard), len(written), said)


def failures(rank, folder):
    """Each fails on one rank only."""

    def no_memory(run, done):
        if rank == 1 and done == ONSET:
            run.optimizer.load_state_dict = mock.Mock(side_effect=MemoryError("no room"))

    def full(on_rank):
        failing = mock.patch("torch.serialization._open_zipfile_writer", side_effect=OSError("disk full"))
        return failing if rank == on_rank else nullcontext()

    results = {"rollback": plain_run({"on_collapse": "rescue"}, no_memory)}
    blind = mock.patch("stabilizer.remedies.weight_bounds.measure", side_effect=MemoryError("no room"))
    with blind if rank == 1 else nullcontext():
        results["limits"] = plain_run({"on_collapse": "repair"})
    with full(1):
        results["snapshot"] = plain_run({"on_collapse": "rescue", "snapshot_dir": folder / "full"})
    with full(0):
        results["checkpoint"] = lightning_run("stop", folder / "full")[:3]
    return results


def trainer_run(action, folder):
    with time_to_spare():
        run = Run(folder / "trainer", {"on_collapse": action}).trainer(ddp_backend="gloo")
    return run.kinds, len(run.rates), run.watcher.checkpoint_path, run.net.state_dict()


def refusal():
    optimizer = ZeroRedundancyOptimizer((model := Tiny()).parameters(), torch.optim.SGD, lr=0.1)
    try:
        stabilizer.AttentionMonitor(model, optimizer=optimizer, on_collapse="rescue")
    except ValueError as error:
        return str(error)


def work(rank, folder):
    faulthandler.dump_traceback_later(240, exit=True)  # ranks that wait for each other for ever
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    wrappers = {"ddp": DistributedDataParallel, "fsdp1": fsdp1, "fsdp2": fsdp2}
    results = {name: loop(wrap, lambda batch: batch.chunk(2)[rank]) for name, wrap in wrappers.items()}
    results |= {how: [compiled(rank, how, watched=w) for w in (False, True)] for how in COMPILED}
    results["uneven"] = uneven(rank)
    results |= {action: lightning_run(action, folder) for action in ("stop", "rescue", "repair")}
    results["raise"] = plain_run({"on_collapse": "raise", "snapshot_dir": folder / "raise"})
    results |= failures(rank, folder) | {"refusal": refusal()}
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    results |= {f"trainer {action}": trainer_run(action, folder) for action in ("stop", "rescue", "repair")}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 2, start_method="fork")
