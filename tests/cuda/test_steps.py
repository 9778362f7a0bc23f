"""Every option's steps on a CUDA device: they work in half precision, and only a sample waits."""

import copy
import io

import pytest
import torch
from torch.linalg import matrix_norm

import stabilizer
from tests.cuda.runs import Run, counting_waits

pytestmark = pytest.mark.cuda


def in_optimizer(run):
    stabilizer.sigma_reparam(run.net, optimizer=run.optimizer, gamma=1.0)


def wrapped(run):
    stabilizer.sigma_reparam(run.net, gamma=1.0)
    run.optimizer = torch.optim.AdamW(run.net.parameters(), run.lr, fused=True)


CASES = {
    "the defaults": ({}, None),
    "limit_updates": ({"limit_updates": True}, None),
    "skip_bad_steps": ({"skip_bad_steps": True}, None),
    "rescue": ({"on_collapse": "rescue"}, None),
    "qk_clip": ({"qk_clip": 1e4}, None),
    "log_spectral_norms": ({"log_spectral_norms": True}, None),
    "σReparam in the optimizer": ({}, in_optimizer),
    "σReparam's wrapper": ({}, wrapped),
    "all": ({"limit_updates": True, "skip_bad_steps": True, "on_collapse": "rescue"}, in_optimizer),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_a_sample_waits_once_and_other_steps_never(case, dtype):
    options, prepare = CASES[case]
    run = Run(options, prepare=prepare, dtype=dtype, width=160).train(31)
    later = {step: waits for step, waits in run.waits.items() if step > 10 and waits}
    assert {step: len(waits) for step, waits in later.items()} == {20: 1, 30: 1}, later
    assert run.monitor.latest.step == 30 and run.held_out_loss < 2.3


def test_a_clip_waits_only_while_it_searches_for_the_heads_rows():
    """It does so at first, and after 1, 2, 4, ... clips."""
    run = Run({"qk_clip": 0.01, "every_n_steps": 2}).train(15)
    assert run.monitor.latest.clipped_heads
    assert [len(run.waits[step]) for step in range(9, 15)] == [0, 1, 0, 1, 0, 1]


def test_a_monitored_run_is_bit_identical():
    options = {"skip_bad_steps": True, "on_collapse": "rescue", "limit_updates": 100.0, "qk_clip": 1e4}
    watched, plain = (Run(own, dropout=0.1).train(25).net.state_dict() for own in (options, None))
    torch.testing.assert_close(watched, plain, atol=0, rtol=0)


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("prepare", [in_optimizer, wrapped])
@pytest.mark.usefixtures("tf32")
def test_sigma_is_right_under_tf32(prepare):
    run = Run({}, prepare=prepare, dtype=None, width=256).train(30)
    said = stabilizer.reparam.spectral_norms(run.net)
    if prepare is in_optimizer:
        (stored,) = run.optimizer.param_groups[0]["sigma_reparam"][-1:]
        weights = [run.optimizer.param_groups[0]["params"][place] for place in stored["params"]]
        pairs = zip(weights, stored["gamma"][:, 0], strict=True)
    else:
        pairs = [(run.net.get_submodule(name).weight, gamma) for name, gamma in said.items()]
    for weight, gamma in pairs:
        assert matrix_norm(weight.detach().cpu().double(), 2) == pytest.approx(gamma.abs().item(), rel=0.02)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("options", "kind"), [({}, "spike"), ({"skip_bad_steps": True}, "skipped")])
def test_a_bad_batch_is_found_from_the_loss_that_arrives_in_the_background(options, kind, dtype):
    run = Run(options, faults={52: "two rows"}, dtype=dtype, dropout=0.1).train(61)
    assert run.events == [(52, kind, "data")]
    assert "in rows 2, 9, counting from 0" in run.monitor.events[0].message


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nan_steps_are_skipped(dtype, fused):
    run = Run({"skip_bad_steps": True}, faults={33: "nan", 34: "inf"}, dtype=dtype, fused=fused).train(41)
    assert run.events == [(33, "skipped", "data")] and run.held_out_loss < 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_rescue_goes_back_to_the_state_that_the_device_had(where, dtype, tmp_path):
    options = {"on_collapse": "rescue", "snapshot_dir": tmp_path if where == "disk" else None}
    run, states = Run(options, dtype=dtype), {}
    for step in range(1, 202):
        run.train(step)
        states[step] = copy.deepcopy((run.net.state_dict(), run.optimizer.state_dict()["state"]))
    run.sharpen()
    while "rescued" not in [kind for _, kind, _ in run.events] and run.step < 260:
        run.train(run.step + 1)
    step = int(run.monitor.events[-1].message.split("back at step ")[1].split(".")[0])
    assert step > 100
    now = run.net.state_dict(), run.optimizer.state_dict()["state"]
    torch.testing.assert_close(now, states[step], atol=0, rtol=0)
    assert run.train(run.step + 40).monitor.healthy and run.held_out_loss < 1.3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_repair_goes_on_without_waits(dtype):
    run = Run({"on_collapse": "repair"}, dtype=dtype, width=160).train(41).sharpen().train(141)
    assert "repaired" in [kind for _, kind, _ in run.events] and run.held_out_loss < 1.5
    assert not any(run.waits[step] for step in range(131, 140))


def test_a_saved_state_goes_on_as_the_run_does():
    options = {"limit_updates": True, "skip_bad_steps": True, "on_collapse": "rescue"}
    run, resumed, file = Run(options).train(25), Run(options), io.BytesIO()
    parts = ("net", "optimizer", "monitor")
    torch.save([getattr(run, part).state_dict() for part in parts], file)
    file.seek(0)
    for part, state in zip(parts, torch.load(file, "cpu", weights_only=True), strict=True):
        getattr(resumed, part).load_state_dict(state)
    resumed.step = 25
    torch.testing.assert_close(resumed.train(45).net.state_dict(), run.train(45).net.state_dict())


def test_a_wrapped_model_is_evaluated_as_its_merged_twin():
    run = Run(None, prepare=wrapped, width=160).train(5)
    merged, tokens = copy.deepcopy(run.net).eval(), torch.randint(11, (4, 9)).cuda()
    stabilizer.merge_reparam(merged)
    weights = torch.ones(1).cuda()
    with torch.no_grad(), counting_waits():
        torch.testing.assert_close(run.net.eval()(tokens, weights), merged(tokens, weights))
