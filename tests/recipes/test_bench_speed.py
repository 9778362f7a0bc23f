import json
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch
import typer
from typer.testing import CliRunner

import stabilizer
from stabilizer import measuring
from stabilizer._torch import DispatchMode
from stabilizer.errors import InputError
from stabilizer.recipes.benchmarks.speed import callback, counts, exact, imports, report, timing
from stabilizer.recipes.benchmarks.speed.counter import OperationCounter
from stabilizer.recipes.benchmarks.speed.plan import choose_plan
from stabilizer.recipes.commands.bench_speed import speed
from stabilizer.recipes.model import Architecture

PLAN = replace(choose_plan(quick=True), device="cpu")


def command(*arguments):
    app = typer.Typer()
    app.command()(speed)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_quick_run_reports_every_part_and_never_overwrites(tmp_path, monkeypatch):
    # One fresh process for all rounds: each would spend seconds importing torch.
    monkeypatch.setattr(imports, "_in_fresh_process", cache(imports._in_fresh_process))
    output = command("--quick", "--out", tmp_path).output
    summary = json.loads((tmp_path / "summary.json").read_text(encoding="utf-8"))
    assert summary["format"] == 1 and list(summary["parts"]) == list(report.PARTS)
    assert all(title in output for title, _ in report.PARTS.values()) and "missed" not in output
    for measurement in (measurement for part in summary["parts"].values() for measurement in part):
        if measurement["rounds"]:
            assert measurement["quartiles"][0] <= measurement["value"] <= measurement["quartiles"][1]
    kept = {f["what"].split(",")[0]: f["value"] for f in summary["parts"]["reparam"] if "kept" in f["what"]}
    assert kept["wrapper"] < 0.1 and kept["in the optimizer"] == 0 and kept["spectral_norm"] >= 1
    with pytest.raises(InputError, match="already holds files"):
        command("--quick", "--only", "memory", "--out", tmp_path)


def test_a_known_cost_comes_out_as_it_went_in(monkeypatch):
    """On a made-up clock, backward takes about 1 and the statistics 0.02."""
    clock = [0.0]

    def taking(seconds, func):
        def timed(*args, **kwargs):
            clock[0] += seconds
            return func(*args, **kwargs)

        return timed

    for module in (callback, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(measuring, "attention_totals", taking(0.02, measuring.attention_totals))
    # Backward gets slower at every step: whole steps feel that, and the monitor's own share must not.
    steps, backward = count(), torch.autograd.backward
    monkeypatch.setattr(
        torch.autograd, "backward", lambda *a, **k: taking(1 + next(steps) / 1e3, backward)(*a, **k)
    )
    measurements = {f.what: f for f in callback._case(PLAN, 1, 16, peer=False, share=0)}
    assert measurements["every step, own share"].quartiles == pytest.approx((2, 2), abs=0.02)
    assert measurements["defaults, own share"].value == pytest.approx(0.2, abs=0.002)
    assert measurements["every step, whole steps"].quartiles != pytest.approx((2, 2), abs=0.02)
    assert measurements["every step, whole steps"].value == pytest.approx(2, abs=0.2)


def test_every_arm_takes_every_place_equally_often():
    turns = list(timing.schedule_arms("abc", replace(PLAN, least_rounds=6)))
    assert turns[:3] == [("a", False), ("b", False), ("c", False)] and all(counts for _, counts in turns[3:])
    places = Counter((arm, index % 3) for index, (arm, _) in enumerate(turns[3:]))
    assert len(places) == 9 and set(places.values()) == {2}


def test_the_peers_compute_what_we_compute():
    attention, x = callback.SwitchedAttention(Architecture()), 10 * torch.randn(2, 40, 64)
    with stabilizer.measure(attention) as layers:
        fused = attention(x)
    attention.eager = True
    torch.testing.assert_close(attention(x), fused)
    torch.testing.assert_close(attention.entropy, layers[""].entropy)
    q, k = torch.randn(2, 1, 2, 40, 64)
    torch.testing.assert_close(exact.whole_matrix(q, k), exact.measured(q, k))


def test_the_counter_counts_launches_waits_and_live_memory():
    counter, x = OperationCounter(), torch.empty(1000, device="meta")
    with DispatchMode(counter), counter.counting_memory():
        (x + 1).view(10, -1).mul_(2)
        y = torch.cat([x, x])
        y.sum().item(), x.cpu(), torch.ones(1).to("meta")
    assert (counter.launches, counter.waits, counter.peak) == (5, 3, 8004)


@pytest.mark.parametrize(
    ("batch", "triton", "most"),
    [
        ("dense", True, 3),
        ("padded", True, 9),
        ("packed", True, 4),
        ("dense", False, 90),
        ("packed", False, 320),
    ],
)
def test_a_sampled_step_waits_once_and_its_launches_and_memory_stay_low(batch, triton, most):
    plan = replace(PLAN, heads=12, count_batch=(8, 1024))
    one, three = (counts.count_sample(plan, layers, batch, triton=triton) for layers in (1, 3))
    plain = [counts.count_sample(plan, layers, batch, watched=False).launches for layers in (1, 3)]
    assert one.waits == three.waits == 1
    assert 0 < (three.launches - plain[1] - one.launches + plain[0]) / 2 <= most
    assert one.peak == pytest.approx(three.peak, abs=1e5) and one.peak < 256e6


@pytest.mark.parametrize("option", ["limit_updates", "skip_bad_steps", "σReparam in the optimizer"])
def test_other_steps_never_wait_and_their_launches_do_not_grow_with_the_layers(option):
    added = []
    for layers in (2, 4):
        step, plain = (counts.count_step(PLAN, layers, 256, own) for own in (option, None))
        added.append((step.launches - plain.launches, step.waits))
    assert added[0] == added[1] and added[0][0] > 0 and added[0][1] == 0


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(2500, dtype=torch.uint8), torch.empty(1500, dtype=torch.uint8)

    assert exact.peak_bytes(work, "cpu") == 4000


@pytest.mark.parametrize(("values", "verdict"), [([0, 1], "met"), ([0, 3], "in noise"), ([2, 3], "missed")])
def test_a_target_is_met_only_beyond_the_spread(values, verdict):
    assert report._verdict(timing.summarise("", "", "%", values, target=1.0)) == verdict
