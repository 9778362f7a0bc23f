"""What counts as far out of line, on made-up series."""

import math
import random

import pytest
import torch

from stabilizer.detect import BadGradientRule
from stabilizer.detect.outliers import Outliers


def flagged(values):
    rule = Outliers(over_noise=6)
    return [i for i, value in enumerate(values) if rule.judge(value, rule.least_loss_rise(0.35, 0.75))]


def noisy(count, level=2.5):
    draw = random.Random(0)
    return [level + 3 * math.exp(-i / 20) + draw.gauss(0, 0.1) for i in range(count)]


def changed(values, steps, value):
    return [value if i in steps else own for i, own in enumerate(values)]


def test_a_streak_does_not_hide_itself():
    assert flagged(noisy(3000)) == []
    assert flagged(changed(noisy(400), range(200, 240), 4.0)) == list(range(200, 240))


def test_a_lasting_rise_becomes_the_level():
    assert flagged(noisy(200) + noisy(600, 6.0)[200:]) == list(range(200, 250))


def test_a_stretch_of_easy_data_does_not_make_the_rest_look_bad():
    assert flagged(changed(noisy(400), range(200, 240), 0.1)) == []


@pytest.mark.parametrize("every", [3, 20, 50])
@pytest.mark.parametrize("value", [5.0, 5000.0])
def test_outliers_that_keep_coming_are_learned_in_the_end(every, value):
    steps = range(200, 20_000, every)
    found = flagged(changed(noisy(20_000), steps, value))
    assert found[:5] == list(steps[:5]) and not set(steps[45:55]) <= set(found)
    assert sum(step > 10_000 for step in found) <= 10


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e38])
def test_one_absurd_value_leaves_the_rule_as_sharp_as_it_was(value):
    assert flagged(changed(changed(noisy(300), [200], value), [210], 4.0))[-1] == 210


def test_tensors_are_judged_as_floats_are():
    values = changed(changed(noisy(300), [*range(100, 110), *range(150, 300)], 7.0), [120], math.nan)
    rule, one = BadGradientRule(), torch.tensor(1.0)
    assert [i for i, value in enumerate(values) if rule.judge(value * one, one)[0][0]] == flagged(values)


def test_the_hard_batches_of_a_nearly_solved_task_are_kept():
    rule, losses = BadGradientRule(), [0.7 * 0.97**i + 0.002 for i in range(300)]
    for loss in changed(losses, [200, 250], 0.5):
        assert not rule.judge(torch.tensor(loss), torch.tensor(20 * loss))[0].any()
    assert rule.judge(torch.tensor(0.002), torch.tensor(4.0))[0].tolist() == [False, True]
