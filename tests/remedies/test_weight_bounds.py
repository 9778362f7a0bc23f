import pytest
import torch
from torch.linalg import svdvals

from stabilizer.remedies import weight_bounds


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 9), (300, 140), (3, 6, 4)], ids=["wide", "tall", "experts"])
def test_limits_cap_singular_values_as_the_svd_does_and_leave_the_rest(shape, dtype):
    matrix, quiet, gain = (torch.randn(size).to(dtype) for size in (shape, shape, (7,)))
    weights = {"matrix": (matrix, list(shape)), "quiet": (quiet, list(shape)), "gain": (gain, None)}
    healthy, before = weight_bounds.measure(weights), (quiet.clone(), gain.clone())
    high = healthy["matrix"][1]
    assert high == pytest.approx(svdvals(matrix.double()).max().item(), rel=0.01)
    u, values, v = torch.linalg.svd(matrix.mul_(2).double(), full_matrices=False)
    gain.mul_(3)
    assert weight_bounds.enforce(weights, healthy) == (1, 1)
    expected = (u * values.clamp(max=high)[..., None, :]) @ v
    torch.testing.assert_close(matrix, expected.to(dtype), atol=1e-4, rtol=2 * torch.finfo(dtype).eps)
    assert torch.equal(quiet, before[0]) and torch.equal(gain, (3 * before[1]).clamp(*before[1].aminmax()))
