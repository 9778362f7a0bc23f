"""Checkpoints of sharded runs: the one that "stop" leaves, and the user's own after a repair."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.sharded.decoder import LR, ONSET, STEPS
from tests.sharded.launch import on_ranks
from tests.sharded.scenarios import assert_alike, train, watch
from tests.sharded.stacks import STACKS, alone

pytestmark = pytest.mark.sharded


def resumed(build, path):
    monitor = watch(stack := build(True), max_lr=LR / 8)
    return train(stack, monitor, range(monitor.resume(path), STEPS))


def stopped(build, folder):
    monitor = watch(stack := build(True), on_collapse="stop", snapshot_dir=folder)
    return train(stack, monitor), monitor.checkpoint_path


def stop_and_resume(_, stack, folder):
    first, path = stopped(STACKS[stack], folder)
    return first, path, resumed(STACKS[stack], path)


def test_stop_leaves_shards_that_any_number_of_ranks_can_resume(tmp_path):
    first, path, again = on_ranks(4, stop_and_resume, "tensor and fsdp2", tmp_path / "four")[0]
    expected, own_path = stopped(alone, tmp_path / "one")
    assert_alike(first, expected)
    assert list((tmp_path / "four").iterdir()) == [Path(path)] and len(list(Path(path).glob("*.distcp"))) == 4
    expected = resumed(alone, own_path)
    assert 0 < min(expected["samples"]) <= ONSET
    assert {event.kind for event in expected["events"]} <= {"warning"}  # an eighth of the jolt remains
    assert_alike(again, expected)
    assert_alike(resumed(alone, path), expected)

    other = alone(False, layers=3)
    before = other.model.head.weight.clone()
    with pytest.raises(ValueError, match=r"does not fit this model.*blocks\.2"):
        watch(other).resume(path)
    assert torch.equal(other.model.head.weight, before)


def refusal(folder, stack):
    with pytest.raises(ValueError) as caught:
        watch(STACKS[stack](False), on_collapse="stop", snapshot_dir=folder)
    return str(caught.value)


@pytest.mark.parametrize("stack", ["pipeline, given as a module", "fsdp1", "zero 2"])
def test_stop_asks_for_a_saver_where_it_has_none(stack):
    assert all("Pass save_checkpoint=" in message for message in on_ranks(2, refusal, stack))


def example(script, folder, *, kill=False):
    """What it prints. ``kill`` ends every process at the first checkpoint after the remedy."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=4", "--standalone"]
    command += ["--local-addr=127.0.0.1", script, folder]
    said = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        for line in launcher.stdout:
            said += line
            if kill and re.search("repaired:|limited:", said) and line.startswith("step "):
                for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
                    process.kill()
                break
    assert kill or launcher.returncode == 0, said
    return said, dict(re.findall(r"^step (\d+): loss (\S+)$", said, re.MULTILINE))


@pytest.mark.parametrize(
    ("option", "remedy"), [("False", "limit_updates on"), ("1e999", "σReparam now runs")]
)
def test_the_example_is_treated_and_resumes_exactly_after_a_kill(option, remedy, tmp_path):
    source = (Path(__file__).parents[2] / "examples/sharded_training.py").read_text()
    (script := tmp_path / "example.py").write_text(
        source.replace('"repair")', f'"repair", limit_updates={option})')
    )
    said, whole = example(script, tmp_path / "whole")
    assert remedy in said
    assert float(whole["120"]) < float(whole["40"])
    _, before = example(script, tmp_path / "killed", kill=True)
    _, after = example(script, tmp_path / "killed")
    assert after and before.keys().isdisjoint(after) and before | after == whole
