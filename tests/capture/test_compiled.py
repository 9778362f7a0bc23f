from contextlib import ExitStack

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from stabilizer.capture.compiled import keep_compiled, running_uncompiled
from stabilizer.capture.session import intercept
from tests.models import Tiny, batches, nothing_attached


@pytest.mark.parametrize("first_to_end", [0, 1])
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_overlapping_blocks_can_end_in_either_order(how, first_to_end):
    """Two callbacks end theirs in the order they began."""
    torch.compiler.reset()
    model, counter, [batch] = Tiny(), CompileCounter(), batches(1)
    if how == "wrapped":
        model = torch.compile(model, backend=counter)
    else:
        model.compile(backend=counter)
    before, uncompiled = dict(vars(model)), []
    with ExitStack() as first, ExitStack() as second:
        for block in (first, second):
            block.enter_context(intercept(model, observe=lambda *_: uncompiled.append(running_uncompiled())))
            block.enter_context(keep_compiled(model))
        (first, second)[first_to_end].close()
        model(batch)
    assert vars(model) == before and nothing_attached()
    # The block that was left still measured both layers, once and on the side, and the step ran compiled.
    assert uncompiled == [False, False] and counter.frame_count == 1
