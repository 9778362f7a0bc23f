import pytest

from stabilizer.reparam import devices


@pytest.fixture(params=["host", "accelerator"])
def either_path(request, monkeypatch):
    """Also run, on the CPU, the code for devices whose values cannot be read without waiting."""
    if request.param == "accelerator":
        monkeypatch.setattr(devices, "_HOST_DEVICES", ())
