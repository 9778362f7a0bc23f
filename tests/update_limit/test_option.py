"""``limit_updates`` in each loop: resuming, what the user is told, and what is refused."""

import copy
import io
import json
import math

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.detect import UpdateScaleWatch
from tests.cli.command import run as command
from tests.integrations import harness, loops
from tests.models import Tiny
from tests.update_limit.twins import MATRICES, Run, pretrained, size, weights


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_every_loop_has_its_steps_bounded(loop, tmp_path):
    run = loop(loops.Run(tmp_path, {"limit_updates": 0.002}, collapses=False))
    for before, after in zip(run.weights, run.weights[1:], strict=False):
        assert [float(size(after[n] - before[n])) for n in MATRICES] == pytest.approx([0.002] * 4, rel=0.15)
    assert run.kinds == ["limited"] and run.watcher.latest.update_scale < 0.2


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(run, limit):
    model, optimizers = copy.deepcopy((run.model, run.optimizers))
    again = Run(limit, model=model, optimizer=lambda _: optimizers)
    again.monitor.load_state_dict(saved_and_loaded(run.monitor.state_dict()))
    again.done = run.done
    return again


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("start", [Tiny, pretrained, lambda: Tiny().bfloat16()])
def test_a_resume_continues_exactly_even_if_the_option_is_forgotten(start, given):
    whole = Run(True, model=start())
    for lr in (0.1, 0.2, 0.15):
        whole.step(lr)
    again = resumed(whole, given)
    for lr in (0.1, 0.08, 0.06, 0.05):
        torch.testing.assert_close(again.step(lr)[0], whole.step(lr)[0], atol=0, rtol=0)
    assert again.monitor.events == whole.monitor.events and whole.monitor.latest.update_scale < 0.2


def test_a_resume_can_change_or_lift_the_limit():
    run = Run(np.float64(0.01)).train(2)
    assert resumed(run, 0.02).bound() == pytest.approx(0.02, rel=0.05)
    lifted = resumed(run, math.inf)
    torch.testing.assert_close(*lifted.step(), atol=0, rtol=0)
    assert "update_limit" not in lifted.monitor.state_dict()


def test_the_small_state_fits_in_json_and_keeps_the_bound():
    run = Run(True, model=pretrained()).train(4)
    again = Run(model=copy.deepcopy(run.model), limit=False)
    again.monitor.load_state_dict(json.loads(json.dumps(run.monitor.state_dict(snapshot=False))))
    assert again.bound() == pytest.approx(
        run.monitor.state_dict()["update_limit"]["bounds"][0]["found"], 0.05
    )


@pytest.mark.parametrize("start", [Tiny, pretrained])
def test_a_lightning_checkpoint_continues_exactly(start, tmp_path):
    def fit(epochs, **resume):
        torch.manual_seed(0)
        module = harness.Module(start(), lr=0.1)
        trainer = harness.trainer(stabilizer.EntropyCallback(limit_updates=True), max_epochs=epochs)
        trainer.fit(module, harness.loader(harness.batches(3)), **resume)
        return module, trainer

    fit(1)[1].save_checkpoint(path := tmp_path / "last.ckpt")
    harness.assert_identical(fit(2, ckpt_path=path)[0], fit(2)[0])


def test_a_trainer_checkpoint_continues_exactly(tmp_path):
    def train(resume=None):
        run = loops.Run(tmp_path, {"limit_updates": True}, collapses=False)
        pretrained(run.net)
        return weights(run.trainer(resume, save_strategy="steps", save_steps=12).net)

    torch.testing.assert_close(train(), train(str(tmp_path / "checkpoint-12")), atol=0, rtol=0)


@pytest.mark.parametrize("remedy", ["rescue", "repair"])
def test_it_goes_on_after_a_remedy(remedy, tmp_path):
    run = loops.Run(tmp_path, {"limit_updates": 0.002, "on_collapse": remedy})
    run.collapses = False

    def blow_up(_):  # outside the optimizer's step, where the limit would undo it
        if len(run.rates) == loops.ONSET:
            for block in run.net.blocks:
                block.attn.qkv.weight.data[:32] *= 60

    run.optimizer.register_step_post_hook(lambda *_: blow_up(None))
    run.plain()
    assert f"{remedy.removesuffix('e')}ed" in run.kinds and "collapse" in run.kinds
    assert (
        run.watcher.latest.update_scale and run.rates[-1] < loops.LR / 4
    )  # as it has failed under the limit
    assert all(w.isfinite().all() for w in run.net.parameters())


def told(scales, first_step=1000):
    watch = UpdateScaleWatch()
    return [e for i, scale in enumerate(scales) for e in watch.update(first_step + 10 * i, scale)]


def test_the_event_comes_once_for_a_lasting_cut_and_again_if_it_deepens():
    assert told([1.0, 0.05, 0.05, 0.9, 1.0, None, 0.4] * 5) == []
    first, second = told([0.1] * 20 + [0.01] * 20)
    assert (first.step, first.kind, second.step) == (1040, "limited", 1220)
    assert "by 10 times" in first.message and "by 100 times" in second.message


def test_the_lower_bound_of_the_first_steps_is_no_sign_of_too_high_a_rate():
    assert told([0.15] * 8 + [0.5] * 30, first_step=0) == []


@pytest.mark.parametrize("kind", ["TensorBoard", "CSV"])
def test_the_report_says_it_and_calls_the_run_healthy(kind, tmp_path, capsys):
    from lightning.pytorch.loggers import CSVLogger

    writer = SummaryWriter(tmp_path / "run") if kind == "TensorBoard" else CSVLogger(tmp_path / "run")
    run = Run(0.001, writer=writer).train(8)
    run.monitor.close()
    (verdict,), (event,) = stabilizer.diagnose(tmp_path / "run"), run.monitor.events
    assert (verdict.status, verdict.advice, verdict.incidents) == ("healthy", [event.message], [])
    command("report", tmp_path / "run", "--out", tmp_path / "page.html")
    assert event.message in capsys.readouterr().out and event.message in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("value", [0, -1.0, math.nan, "yes", None])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="limit_updates must be True, False or a spectral norm"):
        stabilizer.EntropyCallback(limit_updates=value)


def test_a_missing_or_foreign_optimizer_is_refused():
    with pytest.raises(ValueError, match="Pass optimizer="):
        stabilizer.AttentionMonitor(Tiny(), limit_updates=True)
    with pytest.raises(ValueError, match="holds the model's own weights"):
        stabilizer.AttentionMonitor(
            Tiny(), optimizer=torch.optim.SGD(Tiny().parameters()), limit_updates=True
        )


@pytest.mark.filterwarnings("error:limit_updates")
def test_of_two_callbacks_the_later_one_limits():
    first, second = (stabilizer.EntropyCallback(every, limit_updates=0.002) for every in (1, 2))
    harness.fit(first, second, count=6)
    assert first.latest.update_scale is None and second.latest.update_scale < 0.2


def test_steps_that_it_cannot_reach_are_reported():
    run = Run(True)
    run.optimizers.append(torch.optim.SGD(run.model.parameters(), 0.1))
    del run.optimizers[0]
    with pytest.warns(UserWarning, match="does not protect this run"):
        run.train(4)
    assert run.monitor.latest.update_scale is None
