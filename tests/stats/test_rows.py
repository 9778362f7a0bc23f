from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stabilizer.recipes.benchmarks.speed.exact import peak_bytes
from stabilizer.records import AttentionCall
from stabilizer.stats import rows
from stabilizer.stats.rows import row_statistics
from stabilizer.stats.totals import attention_totals
from tests.stats.cases import build, to_device
from tests.stats.definitions import assert_rows_match

CASES = build(600)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_tiles_agree_with_float64(name, device, monkeypatch):
    monkeypatch.delenv("STABILIZER_TRITON", raising=False)
    case = to_device(device, *CASES[name])
    assert_rows_match(row_statistics(*case), *case)


@pytest.mark.parametrize("name", ["padded on either side", "grouped", "chosen queries", "chosen by sequence"])
def test_a_batch_can_span_tiles(name, monkeypatch):
    monkeypatch.setattr(rows, "_CPU_TILE", (50, 1, 1))
    assert_rows_match(row_statistics(*CASES[name]), *CASES[name])


@pytest.mark.parametrize("seed", range(12))
def test_no_visible_key_is_skipped_wherever_a_mask_begins_and_ends(seed):
    torch.manual_seed(seed)
    q, k = torch.randn(2, 2, 2, 700, 4)
    edges = torch.randint(700, (6, 2 if seed % 3 else 1, 1, 1, 1))
    mask = (torch.arange(700) >= edges).sum(0) % 2 == 1  # stretches of keys, with gaps between them
    call = AttentionCall(q, k, 2.0, causal=seed % 2 == 0, mask=mask)
    for which in (range(700), torch.randint(700, (2, 150)).sort().values):
        assert_rows_match(row_statistics(call, which), call, which)


@pytest.mark.parametrize("form", ["scores", "functions"])
def test_other_forms_of_a_call_agree_across_tiles(form):
    call, chosen = CASES["chosen by sequence"]
    if form == "scores":
        other = replace(call, key=None, scores=call.query @ call.key.mT * call.scale + call.mask)
    else:
        other = AttentionCall(
            call.query,
            call.key,
            call.scale,
            score_mod=lambda score, b, h, i, j: score + call.mask[0, h, i, j],
            mask_mod=lambda b, h, i, j: (j <= i) & call.mask[0, h, i, j].isfinite(),
        )
    for which in (chosen, range(600)):
        assert_rows_match(row_statistics(other, which), call, which)


class Results(TorchDispatchMode):
    """Shows ``look`` each operation and what it computed."""

    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view and "empty" not in func.__name__:
            self.look(func.__name__, result)
        return result


def test_collapsed_attention_makes_no_denormal_numbers():
    """They are what would slow it down, on the CPUs that handle them in microcode."""

    def denormals(work):
        found = []

        def look(_, result):
            if result.dtype == torch.float32:
                found.append(((result != 0) & (result.abs() < torch.finfo(torch.float32).tiny)).sum())

        with Results(look):
            work()
        return sum(found)

    call, _ = CASES["padded on either side"]
    call = replace(call, scale=15 * call.scale)
    assert denormals(lambda: (call.query @ call.key.mT * call.scale).softmax(-1)) > 10_000
    assert denormals(lambda: attention_totals(call)) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_reduced_matmul_precision_is_suspended_and_restored(device):
    backend = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    case = to_device(device, *CASES["broad at 10,000"])
    during, before = set(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        chosen = backend.fp32_precision
        with Results(lambda name, _: "bmm" in name and during.add(backend.fp32_precision)):
            measured = row_statistics(*case)
        assert (backend.fp32_precision, torch.get_float32_matmul_precision()) == (chosen, "medium")
    finally:
        torch.set_float32_matmul_precision(before)
    assert during <= {"ieee"} and (during or device == "cuda")
    assert_rows_match(measured, *case)


@pytest.mark.parametrize("padded", [False, True])
def test_memory_at_32768_tokens_and_12_heads_is_under_256_mb_and_at_most_linear(padded, monkeypatch):
    """Only the last, longest block of queries is swept: every block frees what it takes."""
    sweep = rows._sweep
    monkeypatch.setattr(
        rows, "_sweep", lambda call, *rest: rest[1].stop == call.shape[2] and sweep(call, *rest)
    )

    def peak(length):
        q = torch.ones(1, length, 12, 64, dtype=torch.bfloat16).transpose(1, 2)
        mask = (torch.arange(length) < length - 5).view(1, 1, 1, -1) if padded else None
        call = AttentionCall(q, q, 0.125, causal=not padded, mask=mask, self_attention=True)
        return peak_bytes(lambda: attention_totals(call), "cpu")

    assert 1e6 < peak(32768) < min(256e6, 8 * peak(4096))


def test_measuring_does_not_pin_a_precision_that_was_inherited():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "none"
    try:
        torch.backends.fp32_precision = "tf32"
        row_statistics(*CASES["broad at 10,000"])
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision, matmul.fp32_precision = "none", before
