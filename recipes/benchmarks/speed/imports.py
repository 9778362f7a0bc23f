"""What ``import stabilizer`` adds to ``import torch``, in fresh processes."""

import subprocess
import sys
from collections.abc import Iterator

from .plan import Plan
from .timing import Measurement, percent_more, schedule_arms, summarise

# An installed package has its bytecode, as torch has. A checkout gets it from the first run.
_SCRIPT = """
import sys
sys.dont_write_bytecode = False
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import stabilizer
print(middle - start, perf_counter() - start)
"""


def measurements(plan: Plan) -> Iterator[Measurement]:
    runs = [_in_fresh_process() for _ in schedule_arms(["import"], plan, share=0.4)]
    alone, both = zip(*runs[1:], strict=True)  # the first warms the caches
    yield summarise("fresh process", "import torch", "ms", [1000 * seconds for seconds in alone])
    yield summarise("fresh process", "import stabilizer", "%", percent_more(both, alone), target=10.0)


def _in_fresh_process() -> tuple[float, float]:
    printed = subprocess.run([sys.executable, "-c", _SCRIPT], stdout=subprocess.PIPE, check=True).stdout
    alone, both = printed.split()[-2:]
    return float(alone), float(both)
