"""The kernel against the float64 definitions, and against the tiled code where that samples or unpacks."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from stabilizer.stats import triton_launch
from stabilizer.stats.totals import attention_totals
from tests.stats.cases import build, earlier_keys, packed, to_device
from tests.stats.definitions import assert_totals_match

triton = pytest.importorskip("triton")
triton_kernel = pytest.importorskip("stabilizer.stats.triton_kernel")

EXACT = {name: (call, {}) for name, (call, rows) in build(150).items() if rows == range(call.shape[2])}
SHARED_MEMORY = 99 * 1024  # the least that a block gets on any card since sm_80


def other_cases():
    torch.manual_seed(0)
    sampled = {"max_queries": 16, "phase": 3}
    names = ["causal", "more queries than keys", "padded on either side", "bias by head", "everything"]
    lengths, key_lengths = [400, 3, 40, 5, 0, 1, 10, 6, 9], [50, 2, 200, 0, 7, 7, 90, 3, 3]
    padded, causal = EXACT["padded on either side"][0], EXACT["causal"][0]
    by_head = replace(EXACT["bias by head"][0], mask=torch.rand(1, 2, 150, 1) > 0.4)
    return {f"{name}, sampled": (EXACT[name][0], sampled) for name in names} | {
        "a quarter of the queries": (causal, {"max_queries": 70, "layer_heads": 32}),
        "padding that sees keys": (replace(padded, causal=False, self_attention=True), sampled),
        "other queries in each head": (by_head, sampled),
        "packed": (packed(lengths, causal=True), {}),
        "packed, sampled": (packed(lengths, causal=True), sampled),
        "packed with other keys": (packed(lengths, key_lengths, window=(30, 4)), sampled),
        "flex mask": (replace(causal, causal=False, mask_mod=earlier_keys), sampled),
    }


CASES = EXACT | other_cases()


def check(totals, name):
    call, options = CASES[name]
    if name in EXACT:
        assert_totals_match(totals, call)
    else:
        torch.testing.assert_close(totals.cpu(), attention_totals(call, **options), atol=1e-4, rtol=1e-5)


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    calls, results = (tmp_path_factory.mktemp("kernel") / name for name in ("calls.pt", "results.pt"))
    torch.save(CASES, calls)
    command = [sys.executable, "-W", "ignore", "-m", "tests.stats.interpreter", calls, results]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return torch.load(results)


@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernel(name, interpreted):
    check(interpreted[name], name)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("padded on either side", torch.bfloat16),
        ("everything", torch.bfloat16),
        ("packed", torch.bfloat16),
        ("bias by head", torch.half),
        ("large head size", torch.float32),
    ],
)
def test_kernel_compiles_for_sm_90(name, dtype, tmp_path, monkeypatch):
    """Through the launcher's own binding, so that arguments get the types and hints of a real launch."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    call, _ = CASES[name]
    call = replace(call, query=call.query.to(dtype), key=call.key.to(dtype))
    given = triton_launch.arguments(call, triton_launch.Sampling())
    kernel, target = triton_kernel.kernel, GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**given)
    _, signature, constants, hints = kernel._pack_args(backend, {}, *bound)
    compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target=target)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    assert ("wgmma" in compiled.asm["ptx"]) == (dtype != torch.float32)  # tensor cores would round fp32


def test_other_calls_are_left_to_the_tiled_code():
    call, _ = CASES["plain"]
    others = [
        replace(call, scores=call.query @ call.key.mT),
        replace(call, score_mod=lambda score, *_: score),
        replace(call, mask_mod=lambda b, h, i, j: j <= i),
        replace(call, query=call.query.double(), key=call.key.double()),
        replace(call, key=call.key.half()),
        replace(call, query=torch.zeros(1, 1, 4, 512), key=torch.zeros(1, 1, 4, 512)),
    ]
    assert not any(map(triton_launch.supports, others))


@pytest.fixture
def launches(monkeypatch):
    """Those that have succeeded."""
    launched, launch = [], triton_launch.launch
    monkeypatch.setattr(triton_launch, "launch", lambda given: launched.append(launch(given)))
    monkeypatch.setattr(triton_launch, "_failures", [])
    return launched


def test_a_cpu_never_takes_it(launches, monkeypatch):
    monkeypatch.setenv("STABILIZER_TRITON", "1")
    check(attention_totals(CASES["causal"][0]), "causal")
    assert not launches


def test_where_it_cannot_be_built_the_tiled_code_takes_over(launches, monkeypatch, caplog):
    def fail(given):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton_launch, "launch", fail)
    monkeypatch.setattr(triton_launch, "is_available", lambda _: not triton_launch._failures)
    for _ in range(2):
        check(attention_totals(CASES["causal"][0]), "causal")
    assert caplog.text.count("Failed to find C compiler") == 1


@pytest.mark.cuda
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_on_a_gpu(name, launches):
    call, options = CASES[name]
    check(attention_totals(to_device("cuda", call, range(0))[0], **options), name)
    assert launches


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_it_can_be_switched_off_and_equals_the_tiled_code_at_full_size(launches, monkeypatch):
    q, k, _ = (3 * torch.randn(2, 5000, 3, 4, 128)).to("cuda", torch.bfloat16).permute(2, 0, 3, 1, 4)
    call = replace(CASES["causal"][0], query=q, key=k[:, :2])
    by_kernel = [attention_totals(call, max_queries=most) for most in (None, 256)]
    monkeypatch.setenv("STABILIZER_TRITON", "0")
    tiled = [attention_totals(call, max_queries=most) for most in (None, 256)]
    torch.testing.assert_close(by_kernel, tiled, atol=1e-5, rtol=1e-4)
    assert len(launches) == 2
    monkeypatch.setenv("STABILIZER_TRITON", "yes")
    with pytest.raises(ValueError, match="Set it to 0"):
        attention_totals(call)
