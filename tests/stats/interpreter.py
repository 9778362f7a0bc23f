"""Runs the Triton kernel on the CPU: `python -m tests.stats.interpreter CALLS RESULTS`.

It has a process to itself, because Triton decides between compiling and interpreting as it is imported.
"""

import os
import sys

import torch


def main(calls, results):
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    from stabilizer.stats import totals, triton_kernel, triton_launch

    # Two faults of the interpreter itself: it multiplies the bits of bf16 numbers as integers, and its
    # loop bounds rely on int() of a one-element array, which NumPy 2.4 refuses.
    builder, dot = interpreter.interpreter_builder, interpreter.InterpreterBuilder.create_dot
    builder.create_dot = lambda a, b, *rest: dot(
        builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest
    )
    triton_kernel.range = lambda *bounds: range(
        *(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)
    )
    cases = torch.load(calls, weights_only=False)
    triton_launch.is_available, totals._totals = lambda _: True, None  # so that nothing falls back
    torch.save({name: totals.attention_totals(call, **how) for name, (call, how) in cases.items()}, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
