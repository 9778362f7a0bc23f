"""What is said of a run fits its options, and what has been done to it."""

import pytest

import stabilizer
from tests.diagnosis.logs import log
from tests.integrations.faults import Loop
from tests.integrations.harness import NO_LIMIT
from tests.integrations.loops import Run

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def sharpen(loop):
    for block in loop.net.blocks:
        block.attn.qkv.weight.data *= 60
    return loop


@pytest.mark.parametrize("remedy", ["rescue", "repair"])
def test_no_message_advises_what_the_remedy_is_about_to_do(remedy, tmp_path):
    warning, alarm = (
        e
        for e in Run(tmp_path, {"on_collapse": remedy}).plain().watcher.events
        if e.kind in ("warning", "collapse")
    )
    assert warning.message.endswith(f'If an alarm follows, on_collapse="{remedy}" answers it.')
    assert (
        alarm.message.endswith(f'on_collapse="{remedy}" answers this now.') and "max_lr" not in alarm.message
    )


def test_trouble_just_after_a_repair_is_not_dated_to_the_first_sample():
    loop = sharpen(Loop(on_collapse="repair", every_n_steps=2).train(31))
    while "repaired" not in dict(loop.events).values():
        loop.train(1)
    message = sharpen(loop).train(2).monitor.events[-1].message
    assert "since the run was treated" in message and "first sample" not in message


@pytest.mark.parametrize("options", [{"on_collapse": "rescue", **NO_LIMIT}, {"max_lr": 0.002}])
def test_the_trainer_logs_the_learning_rate_that_was_applied(options, tmp_path):
    run = Run(tmp_path, options).trainer(logging_steps=1)
    logged = [
        entry["learning_rate"] for entry in run.hugging_face.state.log_history if "learning_rate" in entry
    ]
    assert logged == pytest.approx(run.rates) and min(logged) < 0.005
    assert "log" not in vars(run.hugging_face)


def test_a_verdict_names_the_repairs_before_its_warning(tmp_path):
    repairs = [(step, kind, "A.") for step in (20, 50) for kind in ("collapse", "repaired")]
    log(tmp_path, range(0, 100, 10), events=[*repairs, (90, "warning", "B.")])
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert verdict.headline.endswith("the run was repaired at step 20 and repaired at step 50.")
