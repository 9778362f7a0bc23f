import pytest
import torch

from stabilizer import native


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request):
    if native.library() is None:
        pytest.skip("the CPU kernels are not in use")
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)
