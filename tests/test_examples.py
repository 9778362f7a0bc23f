import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.parametrize("name", ["plain_loop", "huggingface_trainer"])
def test_the_example_runs_and_logs_entropy(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    assert "Events: []" in capsys.readouterr().out
    (events,) = tmp_path.rglob("events.out.*")
    assert any(
        tag.startswith("attention_entropy/")
        for tag in EventAccumulator(str(events)).Reload().Tags()["scalars"]
    )
