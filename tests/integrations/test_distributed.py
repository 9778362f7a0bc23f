import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

import stabilizer
from tests.integrations.harness import Module, fit, loader, scripted, trainer
from tests.integrations.two_ranks import COMPILED, loop
from tests.models import Tiny, batches


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.integrations.two_ranks", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_statistics_equal_those_of_one_process(ranks, wrapper):
    torch.testing.assert_close(ranks[0][wrapper], ranks[1][wrapper], atol=0, rtol=0)
    torch.testing.assert_close(ranks[0][wrapper], loop(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("how", COMPILED)
def test_compiled_code_is_unchanged_and_measured_as_in_one_process(ranks, how):
    (plain, graphs, _), (watched, watched_graphs, layers) = ranks[1][how]
    torch.testing.assert_close(watched, plain, atol=0, rtol=0)
    assert watched_graphs == graphs > 0
    expected = loop()[1]
    if how == "fsdp2, function":  # nothing can be run again, so the blocks lend their names
        expected = {name.removesuffix(".attn"): stats for name, stats in expected.items()}
    torch.testing.assert_close(layers, expected, atol=1e-5, rtol=1e-5)


def test_ranks_that_see_different_things_decide_alike(ranks):
    assert ranks[0]["uneven"] == ranks[1]["uneven"]
    seen, events = ranks[0]["uneven"]
    assert seen[:2] == [["blocks.0.attn", "blocks.1.attn"], ["blocks.0.attn"]]
    assert [(kind, layers) for _, kind, layers in events] == [("non_finite", ("blocks.1.attn",))]


def test_all_ranks_stop_at_the_same_step(ranks):
    assert ranks[0]["stop"][:3] == ranks[1]["stop"][:3]
    step, _, path, _ = ranks[0]["stop"]
    assert step == 9
    assert torch.load(path)["global_step"] <= 5


@pytest.mark.parametrize(("action", "done"), [("rescue", "rescued"), ("repair", "repaired")])
def test_a_remedy_on_two_ranks_equals_one_process(ranks, action, done):
    with scripted(5, 8):
        single = fit(stabilizer.EntropyCallback(2, action), build=lambda: Module(Tiny()))
    (_, kinds, _, first), (_, _, _, second) = ranks[0][action], ranks[1][action]
    assert kinds == ["collapse", done]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    # Adam magnifies the rounding in the key bias's gradient, which is zero in theory.
    for name, weight in single.state_dict().items():
        if not name.endswith("qkv.bias"):
            torch.testing.assert_close(first[name], weight, atol=1e-4, rtol=0)


def agreed(ranks, name):
    """The kinds of event, the steps done and whether it raised; and each rank's own observations."""
    (first, first_own), (second, second_own) = ranks[0][name], ranks[1][name]
    assert first[:3] == second[:3]
    torch.testing.assert_close(first[3], second[3], atol=0, rtol=0)
    return first[:3], first_own, second_own


def test_every_rank_raises_and_only_the_first_reports(ranks):
    outcome, first, second = agreed(ranks, "raise")
    assert outcome == (["warning", "collapse", "warning"], 19, True)
    assert (first[:2], second[:2]) == ((3, 11), (0, 0))
    assert first[2] == second[2] and Path(first[2].split()[-1]).exists()


@pytest.mark.parametrize(("name", "reason"), [("rollback", "no room"), ("snapshot", "no snapshot")])
def test_a_rescue_that_fails_on_one_rank_happens_on_none(ranks, name, reason):
    outcome, first, _ = agreed(ranks, name)
    assert outcome == (["warning", "collapse", "warning"], 19, False) and reason in first[2]


def test_limits_that_one_rank_cannot_measure_are_used_on_none(ranks):
    outcome, first, _ = agreed(ranks, "limits")
    assert outcome == (["warning", "collapse", "repaired"], 24, False) and "No healthy state" in first[2]


def test_a_checkpoint_that_the_first_rank_cannot_write_hangs_nobody(ranks):
    assert ranks[0]["checkpoint"] == ranks[1]["checkpoint"] == (9, ["collapse", "warning"], None)


def test_an_optimizer_that_hides_its_state_is_refused_a_rescue(ranks):
    assert (
        'ZeroRedundancyOptimizer hides its state. Change that, or use on_collapse="stop"'
        in ranks[0]["refusal"]
    )


@pytest.mark.parametrize(
    ("action", "last", "steps"),
    [("stop", "warning", 18), ("rescue", "rescued", 24), ("repair", "repaired", 24)],
)
def test_the_trainer_acts_alike_on_two_ranks(ranks, action, last, steps):
    first, second = (rank[f"trainer {action}"] for rank in ranks)
    assert first[:3] == second[:3] and first[:2] == (
        ["warning", *["limited"] * (action != "stop"), "collapse", last],
        steps,
    )
    torch.testing.assert_close(first[3], second[3], atol=0, rtol=0)
    assert action != "stop" or Path(first[2], "rng_state_1.pth").exists()


@pytest.mark.slow
def test_events_come_back_from_spawned_processes(tmp_path):
    callback = stabilizer.EntropyCallback(2)
    spawning = trainer(
        callback, devices=2, strategy=DDPStrategy(start_method="spawn"), default_root_dir=tmp_path
    )
    spawning.fit(Module(lr=1e30), loader(batches(12)))
    assert "non_finite" in [event.kind for event in callback.events]
    spawning.save_checkpoint(tmp_path / "parent.ckpt")
    assert list(torch.load(tmp_path / "parent.ckpt")["callbacks"]) == ["EntropyCallback"]
