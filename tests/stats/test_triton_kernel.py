import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from stabilizer.stats.rows import row_statistics
from tests.stats.cases import build, to_device
from tests.stats.definitions import assert_rows_match

triton = pytest.importorskip("triton")
triton_kernel = pytest.importorskip("stabilizer.stats.triton_kernel")

CASES = build(150)
SHARED_MEMORY = 99 * 1024  # the least that a block gets on any card since sm_80


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    calls, results = (tmp_path_factory.mktemp("kernel") / name for name in ("calls.pt", "results.pt"))
    torch.save(CASES, calls)
    command = [sys.executable, "-W", "ignore", "-m", "tests.stats.interpreter", calls, results]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return torch.load(results)


@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernel_agrees_with_float64(name, interpreted):
    assert triton_kernel.supports(CASES[name][0])
    assert_rows_match(interpreted[name], *CASES[name])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("padded on either side", torch.bfloat16),
        ("everything", torch.bfloat16),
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
    call, rows = CASES[name]
    _, given = triton_kernel.arguments(
        replace(call, query=call.query.to(dtype), key=call.key.to(dtype)), rows
    )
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
    assert not any(map(triton_kernel.supports, others))


@pytest.fixture
def launches(monkeypatch):
    launched, launch = [], triton_kernel.row_statistics
    monkeypatch.setattr(triton_kernel, "row_statistics", lambda *given: launched.append(1) or launch(*given))
    return launched


def test_the_switch_changes_nothing_on_a_cpu(launches, monkeypatch):
    monkeypatch.setenv("STABILIZER_TRITON", "1")
    assert_rows_match(row_statistics(*CASES["causal"]), *CASES["causal"])
    assert not launches


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_kernel_on_a_gpu_agrees_with_float64(name, launches, monkeypatch):
    monkeypatch.setenv("STABILIZER_TRITON", "1")
    assert_rows_match(row_statistics(*to_device("cuda", *CASES[name])), *CASES[name])
    assert launches


@pytest.mark.cuda
def test_kernel_is_opt_in(launches, monkeypatch):
    monkeypatch.delenv("STABILIZER_TRITON", raising=False)
    row_statistics(*to_device("cuda", *CASES["plain"]))
    assert not launches
    monkeypatch.setenv("STABILIZER_TRITON", "yes")
    with pytest.raises(ValueError, match="Set it to 1"):
        row_statistics(*to_device("cuda", *CASES["plain"]))
