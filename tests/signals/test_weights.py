import copy

import pytest
import torch
from torch import nn

import stabilizer
from stabilizer.loggers.scalars import scalars
from stabilizer.signals.weights import ENTRIES, probe

pytestmark = pytest.mark.filterwarnings("ignore:.*attention")


def sample_of(model, change, loss=1.0):
    monitor = stabilizer.AttentionMonitor(model)
    with monitor.watch(0):
        pass
    with torch.no_grad():
        change()
    monitor.update(0, loss=loss)
    return monitor.latest


@pytest.mark.parametrize(("width", "error"), [(16, 1e-5), (512, 0.1)])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD])
def test_signals_agree_with_whole_matrices(make, width, error):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 2 * width))
    before, optimizer = copy.deepcopy(model), make(model.parameters(), lr=0.01)
    model(torch.randn(64, width)).square().sum().backward()
    sample = sample_of(model, optimizer.step)
    for block in (0, 1):
        old, new = before[block].weight.detach(), model[block].weight.detach()
        logged = scalars(sample)
        assert logged[f"update_ratio/{block}"] == pytest.approx(float((new - old).norm() / old.norm()), error)
        assert logged[f"weight_rms/{block}"] == pytest.approx(float(new.square().mean().sqrt()), error)


def test_a_block_has_its_median_matrix():
    layers = [nn.Linear(8, 8) for _ in range(3)]
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Sequential(*layers)]), "head": nn.Linear(8, 2)})

    def change():
        for layer, factor in zip([*layers, model["head"]], (1.5, 1.01, 1.1, 1.2), strict=True):
            layer.weight.mul_(factor)

    assert sample_of(model, change).signals["update_ratio"] == pytest.approx(
        {"blocks.0": 0.1, "head": 0.2}, 1e-4
    )


def test_what_did_not_move_or_cannot_be_measured_is_absent_and_not_zero():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("still", "frozen", "zero", "broken", "moved")})
    model["lazy"] = nn.LazyLinear(4)
    model["frozen"].requires_grad_(False)
    nn.init.zeros_(model["zero"].weight)

    def change():
        model["zero"].weight.add_(1), model["broken"].weight.fill_(torch.nan), model["moved"].weight.mul_(2)

    assert sample_of(model, change).signals["update_ratio"] == {"moved": 1.0}


def test_the_weights_are_not_copied_and_every_row_and_column_is_looked_at():
    layer = nn.Linear(1024, 1024)
    layer.weight.data = torch.arange(2.0**20).view(1024, 1024)
    entries = probe(layer).entries.long()
    assert entries.shape == (1, ENTRIES)
    assert len((entries // 1024).unique()) > 1000 and len((entries % 1024).unique()) > 1000


@pytest.mark.parametrize("resumed", [False, True])
def test_the_loss_noise_is_the_mean_move_from_step_to_step(resumed):
    monitor = stabilizer.AttentionMonitor(nn.Linear(2, 2), every_n_steps=3)
    for step, loss in enumerate([4.0, 3.0, 5.0, 2.0]):
        if resumed and step == 2:
            state, monitor = (
                monitor.state_dict(),
                stabilizer.AttentionMonitor(nn.Linear(2, 2), every_n_steps=3),
            )
            monitor.load_state_dict(state)
        monitor.update(step, loss=torch.tensor(loss))
    assert monitor.latest.loss_noise == (1 + 2 + 3) / 3


def test_a_sample_knows_of_sigma_reparam():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    assert not sample_of(model, lambda: None).reparametrized
    stabilizer.sigma_reparam(model)
    assert sample_of(model, lambda: None).reparametrized


def test_a_wrapped_matrix_has_no_size_since_it_is_divided_by_it():
    model = stabilizer.sigma_reparam(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    signals = sample_of(model, lambda: model[0].weight_raw.mul_(2)).signals
    assert signals == {"update_ratio": {"0": pytest.approx(1)}}
