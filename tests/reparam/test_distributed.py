"""Two real processes against one. Starting them is slow, so one `ddp_spawn` run carries every case."""

import sys
import traceback

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn

from stabilizer import merge_reparam, sigma_reparam
from stabilizer.reparam import spectral_norms
from tests.integrations.harness import loader, trainer
from tests.reparam.tiny import GPT, assert_same_state, loss_of, text

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def build():
    """Double precision, so that only a real difference shows. The head is large enough for a subspace."""
    torch.manual_seed(0)
    model = GPT(16, 2)
    model.blocks[1] = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model.head = nn.Sequential(nn.Linear(16, 136), nn.Linear(136, 256))
    return sigma_reparam(model.double(), gamma=1.0)


def own_half(ids):
    return ids.chunk(2)[dist.get_rank()] if dist.is_initialized() else ids


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def run(model, steps=range(4)):
    optimizer = sgd(model)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, own_half(text(step))).backward()
        optimizer.step()
    return model


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy({nn.TransformerEncoderLayer})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def gathered(model):
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in model.state_dict().items()
    }


def recomputed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build()
    model.blocks = nn.Sequential(*map(checkpoint_wrapper, model.blocks))
    return model


def resumed():
    first, second = run(fsdp2(build()), range(2)), fsdp2(build())
    second.load_state_dict(first.state_dict())
    return gathered(run(second, range(2, 4)))


def refusals():
    sharded = fsdp2(build())
    attempts = {
        "wrap after FSDP2": lambda: sigma_reparam(fsdp2(GPT())),
        "wrap after FSDP1": lambda: sigma_reparam(fsdp1(GPT())),
        "wrap after DDP": lambda: sigma_reparam(nn.parallel.DistributedDataParallel(GPT())),
        "merge a sharded model": lambda: merge_reparam(sharded),
        "merge a sharded state": lambda: merge_reparam(sharded.state_dict()),
        "load plain shards": lambda: sharded.load_state_dict(fsdp2(merge_reparam(build())).state_dict()),
    }
    messages = {}
    for name, attempt in attempts.items():
        with pytest.raises((ValueError, RuntimeError)) as error:
            attempt()
        messages[name] = str(error.value)
    return messages


CASES = {
    "ddp": lambda: gathered(run(nn.parallel.DistributedDataParallel(build())).module),
    "fsdp2": lambda: gathered(run(fsdp2(build()))),
    "fsdp2 with checkpointing": lambda: gathered(run(fsdp2(recomputed()))),
    "fsdp1": lambda: gathered(run(fsdp1(build()))),
    "fsdp1 with original parameters": lambda: gathered(run(fsdp1(build(), use_orig_params=True))),
    "resumed": resumed,
    "refusals": refusals,
    "norms": lambda: [spectral_norms(fsdp2(build())), spectral_norms(fsdp1(GPT(), use_orig_params=True))],
}


class Lit(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.net, self.folder = build(), folder

    def training_step(self, ids):
        return loss_of(self.net, own_half(ids))

    def configure_optimizers(self):
        return sgd(self)

    def on_train_end(self):
        results = {}
        for name, case in CASES.items():
            try:
                results[name] = case()
            except Exception:
                results[name] = traceback.format_exc()
        torch.save(results, self.folder / f"{self.global_rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    module = Lit(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        spawner = trainer(
            strategy="ddp_spawn", devices=2, use_distributed_sampler=False, default_root_dir=folder
        )
        spawner.fit(module, loader([text(step) for step in range(4)]))
    return [torch.load(folder / f"{rank}.pt") | {"ddp_spawn": module.net.state_dict()} for rank in range(2)]


def result(ranks, case, rank=0):
    assert not isinstance(ranks[rank][case], str), ranks[rank][case]
    return ranks[rank][case]


@pytest.mark.parametrize("case", ["ddp_spawn", *(name for name in CASES if "dp" in name)])
def test_two_processes_match_one(ranks, case):
    one = run(build()).state_dict()
    two = result(ranks, case)
    assert_same_state(result(ranks, case, rank=1), two)
    # Under FSDP, u is brought up to date by the next forward.
    compared = [
        key
        for key in one
        if "fsdp" not in case or not key.endswith(("_u", "_sigma", "_merge_reparam", "_leaders"))
    ]
    assert_same_state({k: two[k] for k in compared}, {k: one[k] for k in compared}, rtol=1e-7, atol=1e-9)
    assert_same_state(merge_reparam(two), merge_reparam(one), rtol=0.01, atol=1e-9)


def test_fsdp_resumes_bit_for_bit(ranks):
    assert_same_state(result(ranks, "resumed"), result(ranks, "fsdp2"))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        ("wrap after FSDP2", "pass it as optimizer=, or wrap, then shard"),
        ("wrap after FSDP1", "then wrap, then shard"),
        ("wrap after DDP", "wrap before DDP"),
        ("merge a sharded model", "Gather its full state dict"),
        ("merge a sharded state", "Gather a full state dict"),
        ("load plain shards", "before sharding"),
    ],
)
def test_the_wrong_order_is_refused(ranks, attempt, words):
    assert words in result(ranks, "refusals")[attempt]


def test_sharded_weights_have_no_spectral_norm(ranks):
    assert result(ranks, "norms") == [{}, {}]
