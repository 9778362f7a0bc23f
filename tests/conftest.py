import pytest
import torch

from stabilizer import native

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["kernels", "torch"])
def either_code(request, monkeypatch):
    """Also run the torch code, which serves every GPU and each CPU that the kernels are not built for."""
    if request.param == "torch":
        monkeypatch.setattr(native, "library", lambda: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
