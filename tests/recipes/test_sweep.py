import pytest

from stabilizer.recipes.experiments import sweep
from tests.cli.command import refusal, run, summary_in

SMALL = ["sweep", "--steps", 4, "--seeds", 1, "--lr", 0.01]


def test_sensitivity_caps_each_run_at_its_initial_loss():
    finals = {0.1: [2.0, 2.2], 0.2: [3.0, 9.0], 0.4: [None, None]}
    rows = [{"lr": lr, "final_loss": x, "initial_loss": 5.0} for lr, seeds in finals.items() for x in seeds]
    result = sweep.outcome(rows)
    assert (result["best_lr"], result["best_loss"]) == (0.1, pytest.approx(2.1))
    assert result["sensitivity"] == pytest.approx((2.1 + 4 + 5) / 3 - 2.1)


def test_runs_that_all_diverge_have_no_best_and_no_sensitivity(tmp_path, capsys):
    run(*SMALL[:-1], 1e6, "--lr", 1e7, "--setting", "no-norm", "--out", tmp_path)
    result = summary_in(tmp_path)["results"]["no-norm"]["baseline"]
    assert (result["best_lr"], result["best_loss"], result["sensitivity"]) == (None, None, None)
    assert "no run learned" in capsys.readouterr().out


@pytest.mark.slow
def test_every_method_and_setting_trains_differently(tmp_path, capsys):
    run(*SMALL, "--out", tmp_path)
    assert capsys.readouterr().out.count("needs two rates") == 32
    runs = [row for row in summary_in(tmp_path)["runs"] if row["method"] != "limit_updates"]
    standard = summary_in(tmp_path)["results"]["standard"]
    assert standard["limit_updates"]["losses"] != standard["baseline"]["losses"]  # it cuts the first steps
    assert len({row["final_loss"] for row in runs}) == 16  # the monitor's three do nothing to a healthy run
    assert (
        len({row["final_loss"] for row in runs if row["method"] not in ("reparam", "qk_norm", "both")}) == 4
    )
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.slow
def test_under_muon_a_clip_changes_a_run_whose_logits_grow(tmp_path):
    methods = ["--method", "baseline", "--method", "qk_clip"]
    run("sweep", "--steps", 60, "--seeds", 1, "--lr", 1, "--setting", "muon", *methods, "--out", tmp_path)
    plain, clipped = summary_in(tmp_path)["runs"]
    assert (plain["method"], clipped["method"]) == ("baseline", "qk_clip")
    assert plain["final_loss"] != clipped["final_loss"]


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_to_the_same_result(tmp_path, monkeypatch):
    options = [*SMALL, "--setting", "no-norm", "--out"]
    run(*options, tmp_path / "whole")
    trained, train = [], sweep._train

    def interrupted(setup, *key):
        trained.append(key)
        if len(trained) == 3:
            raise SystemExit
        return train(setup, *key)

    monkeypatch.setattr(sweep, "_train", interrupted)
    with pytest.raises(SystemExit):
        run(*options, tmp_path / "parts")
    run(*options, tmp_path / "parts")
    assert [key[1] for key in trained] == [
        "baseline",
        "reparam",
        "qk_norm",
        "qk_norm",
        *list(sweep.METHODS)[3:],
    ]
    assert summary_in(tmp_path / "parts") == summary_in(tmp_path / "whole")


def test_a_folder_with_anything_else_is_left_alone(tmp_path):
    text, out = tmp_path / "text", tmp_path / "out"
    options = [*SMALL, "--setting", "standard", "--data", text, "--out"]
    text.write_text("ab" * 999)
    run(*options, out)
    before = summary_in(out)
    text.write_text("cd" * 999)
    assert "differs in checksum" in refusal(*options, out)
    assert summary_in(out) == before
    assert "already holds files" in refusal(*options, tmp_path)
    (tmp_path / "summary.json").write_text('{"format": 1, "runs": {}}')
    assert "not a sweep's summary" in refusal(*options, tmp_path)
