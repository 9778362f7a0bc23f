"""The routers' loads, against the choices that each model's own code has made."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.recipes.benchmarks.detection.models import decoder
from tests.models import Tiny, batches

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
TOKENS = torch.randint(256, (4, 16), generator=torch.Generator().manual_seed(0))
SIZES = {"num_experts_per_tok": 2, "intermediate_size": 16, "moe_intermediate_size": 16}
KINDS = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "layer_types": ["full_attention"]},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 16},
    "glm4_moe": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
}


def signals(model, run):
    monitor = stabilizer.AttentionMonitor(model)
    with monitor.watch(0):
        run()
    monitor.update(0)
    return monitor.latest.signals


def assert_loads(found, chosen, experts):
    shares = chosen.flatten().bincount(minlength=experts) / chosen.numel()
    entropy, least = torch.special.entr(shares).sum().item(), math.log(chosen.shape[-1])
    values = [one for name in ("entropy", "max_load", "spread") for one in found[f"router_{name}"].values()]
    spread = (entropy - least) / (math.log(experts) - least)
    assert values == pytest.approx([entropy / math.log(experts), shares.max().item(), spread], abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_models_of_transformers(kind, monkeypatch):
    model, chosen, topk = decoder(kind, layers=1, **SIZES | KINDS[kind]), [], torch.topk
    for weight in (weight for weight in model.parameters() if weight.shape == (8, 32)):
        nn.init.normal_(weight)

    def noted(*args, **kwargs):
        chosen.append((result := topk(*args, **kwargs))[1])
        return result

    with monkeypatch.context() as patch:
        patch.setattr(torch, "topk", noted)
        patch.setattr(torch.Tensor, "topk", noted)
        model(TOKENS)
    assert_loads(signals(model, lambda: model(TOKENS)), chosen[-1], 8)


class Mixture(nn.Module):
    def __init__(self, is_dense, top_k=2):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 4), nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.is_dense, self.top_k = is_dense, top_k

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, self.chosen = self.gate(flat).softmax(1).topk(2)
        gates, out = (F.one_hot(self.chosen, 4) * weights[..., None]).sum(1), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows = torch.arange(len(flat)) if self.is_dense else gates[:, number].nonzero()[:, 0]
            out = out.index_add(0, rows, expert(flat[rows]) * gates[rows, number, None])
        return x + out.view_as(x)


def with_mixture(*args):
    net = Tiny()
    net.blocks.append(Mixture(*args))
    return net


@pytest.mark.parametrize("options", [(False, None), (True, 2)])
def test_a_hand_written_mixture(options):
    net = with_mixture(*options)
    found = signals(net, lambda: net(batches(1)[0]))
    assert_loads(found, net.blocks[2].chosen, 4)
    assert list(found["router_entropy"]) == ["blocks.2.gate"]


def test_a_load_that_cannot_be_read_and_a_gated_mlp_are_left_out():
    net, llama = with_mixture(True, None), transformers.AutoModelForCausalLM.from_config(decoder().config)
    assert "router_entropy" not in signals(net, lambda: net(batches(1)[0])) | signals(
        llama, lambda: llama(TOKENS)
    )


@pytest.mark.parametrize("ends_collapsed", [False, True])
def test_a_collapsed_router_gives_one_warning_which_the_report_repeats_while_it_stands(
    ends_collapsed, tmp_path
):
    net = with_mixture(False)
    with SummaryWriter(tmp_path) as writer:
        monitor = stabilizer.AttentionMonitor(net, every_n_steps=1, writer=writer)
        for step, batch in enumerate(batches(20)):
            net.blocks[2].gate.bias.data[:2] = 50.0 if 3 <= step < (20 if ends_collapsed else 15) else 0.0
            with monitor.watch(step):
                loss = net(batch)
            monitor.update(step, loss=loss)
    assert [(e.step, e.kind, e.layers) for e in monitor.events] == [(7, "warning", ("blocks.2.gate",))]
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert verdict.status == ("warning" if ends_collapsed else "healthy")
    assert ("load-balancing" in verdict.next_step) == ends_collapsed
