"""Whatever goes wrong, a run ends trained, or ends loudly with a good checkpoint on disk."""

import itertools
import random

import pytest

from tests.integrations.faults import LOOPS, TRAINED, Run, checkpoint_losses

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
ACTIONS = ("warn", "stop", "raise", "rescue", "repair")
ENDINGS = ("recovered", "rescued", "repaired")
CASES = list(itertools.product(LOOPS, ACTIONS))
SEEDS = [*range(len(CASES)), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(CASES), 300))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_ends_trained_or_loudly_with_a_good_checkpoint(seed, tmp_path):
    (loop, action), draw = CASES[seed % len(CASES)], random.Random(seed)
    steps = draw.randint(70, 110)
    # The first good checkpoint is from step 30. The last steps, after the last sample, are drawn more often.
    step = draw.choice([draw.randrange(32, steps), draw.randrange(32, steps), steps - draw.randint(1, 10)])
    faults = draw.choice(
        [{draw.choice(["nan_at", "nan_gradient_at"]): step}, {"jump_at": step}, {"jump_at": step}, {}]
    )
    if not faults or draw.random() < 0.4:
        faults["kill_at"] = draw.randrange(max(step - 10, 31), steps)
    run = Run(tmp_path / "run", {"on_collapse": action}, steps, **faults).train(loop)

    story = f"{loop.__name__}, {action}, {faults} in {steps} steps: loss {run.loss:.2f}, {run.kinds}"
    if not run.loss < TRAINED:
        assert run.kinds and run.kinds[-1] not in ENDINGS, story
        assert any(loss < TRAINED for loss in checkpoint_losses(run.folder).values()), story
    if "nan_gradient_at" in faults and action in ("rescue", "repair"):
        assert run.loss < TRAINED and run.kinds == ["skipped"], story
    elif "nan_at" in faults or "nan_gradient_at" in faults:
        assert "non_finite" in run.kinds and run.raised == (action == "raise"), story
        assert run.loss < TRAINED or action != "rescue", story
    elif "jump_at" not in faults:
        assert run.loss < TRAINED and run.kinds == [], story
