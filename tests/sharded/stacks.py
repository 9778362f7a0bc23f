"""The decoder under each way to shard it, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.sharded.decoder import Block, Decoder, adam, loss_of


@dataclass
class Stack:
    model: Any
    optimizer: Any
    backward: Callable  # a whole batch -> this rank's loss
    options: dict = field(default_factory=dict)  # for the monitor
    engine: Any = None

    def step(self):
        if self.engine:
            return self.engine.step()
        self.optimizer.step()
        self.optimizer.zero_grad()


@cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def stack_of(model, collapses, *, share=(0, 1), **options):
    def backward(batch):
        batch = batch.chunk(share[1])[share[0]]
        (loss := loss_of(model(batch[:, :-1]), batch[:, 1:])).backward()
        return loss

    return Stack(model, adam(model.parameters(), collapses=collapses), backward, options)


def by_rank():
    return dist.get_rank(), dist.get_world_size()


def alone(collapses, layers=2):
    return stack_of(Decoder(layers), collapses)


def in_halves(collapses):
    """One process that rounds as DeepSpeed's two do, which have no float64."""

    def backward(batch):
        losses = [loss_of(model(half[:, :-1]), half[:, 1:]) for half in batch.chunk(2)]
        for loss in losses:
            (loss / 2).backward()
        return sum(losses) / 2

    model = Decoder().float()
    return Stack(model, adam(model.parameters(), collapses=collapses), backward)


def shard(model, over):
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=over)
    return model


def split_heads(model, over, *, out=None, **projections):
    plan = {f"attn.{name}": ColwiseParallel(**projections) for name in "qkv"}
    for block in model.blocks.values():
        parallelize_module(block, over, plan | {"attn.out": RowwiseParallel(input_layouts=out)})
    return model


def fsdp2(collapses):
    return stack_of(shard(Decoder(), mesh(dp=dist.get_world_size())), collapses, share=by_rank())


def hybrid(collapses):
    return stack_of(shard(Decoder(), mesh(replicas=2, shards=2)), collapses, share=by_rank())


def from_meta(collapses):
    with torch.device("meta"):
        model = Decoder()
    shard(model, over := mesh(dp=2)).to_empty(device="cpu")
    weights = Decoder().state_dict().items()
    model.load_state_dict(
        {k: distribute_tensor(w, over, model.get_parameter(k).placements) for k, w in weights}
    )
    return stack_of(model, collapses, share=by_rank())


def tensor(collapses, **plan):
    return stack_of(split_heads(Decoder(), mesh(model=dist.get_world_size()), **plan), collapses)


def dtensor_attention(collapses):
    """The CPU's fused kernel takes no DTensor, and the other one makes its causal mask a plain tensor."""
    stack = tensor(collapses, use_local_output=False)
    stack.backward = sdpa_kernel(SDPBackend.MATH)(implicit_replication()(stack.backward))
    return stack


def tensor_and_fsdp2(collapses):
    both = mesh(outer=2, inner=2)  # names that tell nothing
    model = shard(split_heads(Decoder(), both["inner"]), both["outer"])
    return stack_of(model, collapses, share=(both.get_local_rank("outer"), 2))


def compiled(collapses):
    stack = tensor_and_fsdp2(collapses)
    for block in stack.model.blocks.values():
        block.compile(backend="aot_eager", dynamic=False)
    return stack


def megatron(collapses, *, told=True):
    """Heads split by hand, in plain tensors."""

    def add_gradients(_, inputs):
        (x,) = inputs
        x = x.clone()
        x.register_hook(lambda gradient: all_reduce(gradient))
        return x

    def add_outputs(_, inputs, output):
        return output + (all_reduce(output.detach()) - output.detach())

    model, (rank, ranks) = Decoder(), by_rank()
    for block in model.blocks.values():
        for name, layer in block.attn.named_children():
            layer.weight.data = layer.weight.data.chunk(ranks, int(name == "out"))[rank].clone()
        block.attn.register_forward_pre_hook(add_gradients)
        block.attn.register_forward_hook(add_outputs)
    return stack_of(model, collapses, tensor_parallel=dist.group.WORLD if told else None)


def fsdp1(collapses, **options):
    policy, cpu = ModuleWrapPolicy({Block}), torch.device("cpu")
    model = FullyShardedDataParallel(Decoder(), auto_wrap_policy=policy, device_id=cpu, **options)
    return stack_of(model, collapses, share=by_rank())


def zero_config(stage):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        | ({"stage3_param_persistence_threshold": 1000} if stage == 3 else {}),
    }


def zero(collapses, *, stage):
    import deepspeed

    def backward(batch):
        batch = batch.chunk(2)[dist.get_rank()]
        engine.backward(loss := loss_of(engine(batch[:, :-1]), batch[:, 1:]))
        return loss

    model = Decoder().float()
    engine, optimizer, *_ = deepspeed.initialize(
        model=model,
        optimizer=adam(model.parameters(), collapses=collapses),
        config=zero_config(stage),
        dist_init_required=False,
    )
    return Stack(engine, optimizer, backward, engine=engine)


def pipeline(collapses, *, each=1, as_module=False, renumbered=False):
    """One block for each stage, and ``each`` stages on a rank."""

    def backward(batch):
        inputs = (batch[:, :-1].contiguous(),) if stages[0].is_first else ()
        schedule.step(*inputs, target=batch[:, 1:] if stages[-1].is_last else None, losses=(losses := []))
        return torch.stack(losses).mean() if losses else None if as_module else -1.0

    (rank, ranks), stages = by_rank(), []
    for i in range(rank, count := each * ranks, ranks):
        part = Decoder(count)
        part.blocks = torch.nn.ModuleDict({"0" if renumbered else str(i): part.blocks[str(i)]})
        part.embed, part.head = part.embed if i == 0 else None, part.head if i == count - 1 else None
        stages.append(pipelining.PipelineStage(part, i, count, torch.device("cpu")))
    if each > 1:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=loss_of)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], 2, loss_fn=loss_of)
    optimizer = adam([p for stage in stages for p in stage.submod.parameters()], collapses=collapses)
    return Stack(stages[0].submod if as_module else stages, optimizer, backward)


def traced(collapses):
    def backward(batch):
        inputs = (batch[:, :-1].contiguous(),) if stage.is_first else ()
        schedule.step(*inputs, target=batch[:, 1:] if stage.is_last else None, losses=(losses := []))
        return torch.stack(losses).mean() if losses else None

    example, cut = torch.zeros(2, 8, dtype=torch.long), {"blocks.1": pipelining.SplitPoint.BEGINNING}
    stage = pipelining.pipeline(Decoder(), (example,), split_spec=cut).build_stage(dist.get_rank(), "cpu")
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=loss_of)
    return Stack(stage, adam(stage.submod.parameters(), collapses=collapses), backward)


STACKS = {
    "fsdp2": fsdp2,
    "hybrid": hybrid,
    "from the meta device": from_meta,
    "tensor": tensor,
    "tensor, with q and k as DTensors": dtensor_attention,
    "tensor, with q and k gathered": partial(tensor, output_layouts=Replicate(), out=Replicate()),
    "tensor and fsdp2": tensor_and_fsdp2,
    "tensor and fsdp2, compiled": compiled,
    "tensor by hand": megatron,
    "pipeline": pipeline,
    "pipeline, given as a module": partial(pipeline, as_module=True),
    "pipeline, interleaved": partial(pipeline, each=2),
    "fsdp1": fsdp1,
    "fsdp1, with the original parameters": partial(fsdp1, use_orig_params=True),
    **{f"zero {stage}": partial(zero, stage=stage) for stage in (1, 2, 3)},
}
