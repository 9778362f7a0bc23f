"""Under NCCL, a rank that has not called ``set_device`` would otherwise talk through the first GPU."""

from types import SimpleNamespace

import pytest
import torch

import stabilizer
from stabilizer.distributed import ranks


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "cuda:3"), ("cuda:nccl,cpu:gloo", "cpu")])
def test_numbers_from_the_host_travel_through_the_models_own_gpu(backends, device, monkeypatch):
    stabilizer.AttentionMonitor(model := torch.nn.Linear(2, 2))
    model.parameters = lambda: [SimpleNamespace(device=torch.device(name)) for name in ("cpu", "cuda:3")]
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    assert ranks._collective_device() == torch.device(device)
