import json
import math
import os
import subprocess
import sys
from dataclasses import asdict
from html.parser import HTMLParser

import pytest

import stabilizer
from stabilizer.cli.app import app
from stabilizer.cli.report import report
from stabilizer.diagnosis import runs
from stabilizer.errors import InputError
from tests.cli.command import refusal
from tests.diagnosis.logs import damage, falling, log

STEPS = range(0, 100, 10)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, capsys):
    name, layer, message = "<u>[red]$a_$ 实验", "<script>x</script>", "<i>{{ 7 * 7 }}</i> [/bold] &amp;"
    events = [(30, "non_finite", message)]
    log(
        tmp_path / name,
        range(0, 60, 10),
        lambda s: 0.5 if s < 30 else math.nan,
        events=events,
        layers=[layer],
    )
    log(tmp_path / "other", [0], lambda _: 0.7)
    report([tmp_path], tmp_path / "page.html")
    page, printed = Page(tmp_path / "page.html"), capsys.readouterr().out
    assert all(text in page.text for text in (name, layer, message))
    assert not page.tags & {"script", "u", "i", "link"}
    assert sorted(link[:4] for link in page.links) == ["#run"] * 2 + ["data"] * 3
    assert name in printed and message in printed


def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no folder"):
        report([tmp_path / "missing"], tmp_path / "out")
    with pytest.raises(InputError, match="no TensorBoard event files"):
        report([tmp_path])
    assert not any(tmp_path.iterdir())
    log(tmp_path / "a", [0])
    log(tmp_path / "b", [0])
    (tmp_path / "old.html").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        report([tmp_path], tmp_path / "old.html")
    assert (tmp_path / "old.html").read_text() == "mine"
    monkeypatch.setattr(runs, "MAX_FOLDERS", 1)
    with pytest.raises(InputError, match="in 2 folders"):
        report([tmp_path])


@pytest.mark.parametrize("heads", [False, True])
def test_the_page_shows_the_affected_heads_where_they_were_logged(tmp_path, heads):
    log(tmp_path, range(0, 300, 10), falling, events=[(240, "collapse", "Why.", "blocks.12")], heads=heads)
    report([tmp_path], tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert sum(link.startswith("data") for link in page.links) == 1 + heads
    assert ("log_heads=True" in page.text) != heads


@pytest.mark.parametrize(
    ("kinds", "code"), [("", 0), ("warning", 0), ("collapse", 1), ("collapse repaired", 0), ("diverged", 1)]
)
def test_check_fails_while_an_alarm_stands_and_writes_no_page(tmp_path, monkeypatch, kinds, code):
    monkeypatch.chdir(tmp_path)
    log(tmp_path / "runs/a", STEPS, events=[(50, kind, "Why.") for kind in kinds.split()])
    log(tmp_path / "runs/b", STEPS)
    assert (app(["report", "runs", "--check"], standalone_mode=False) or 0) == code
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_check_does_not_pass_what_it_could_not_see(tmp_path):
    log(tmp_path / "damaged", STEPS, events=[(90, "collapse", "Why.")])
    damage(tmp_path / "damaged", 0.5)
    log(tmp_path / "blind", STEPS, layers=[])
    assert "may hide an alarm" in refusal("report", tmp_path / "damaged", "--check")
    assert "not measured" in refusal("report", tmp_path / "blind", "--check")


def test_the_terminal_lists_every_incident(tmp_path, capsys):
    events = [(10, "collapse", "A.", "blocks.1"), (10, "repaired", "B."), (70, "warning", "C.")]
    log(tmp_path, STEPS, events=events)
    report([tmp_path], check=True)
    assert capsys.readouterr().out.splitlines()[1:-2] == [
        "  Incident 1: collapse at step 10, repaired at step 10. In blocks.1.",
        "  Incident 2: warning at step 70; not over.",
        "  C.",
    ]


def test_json_is_strict_and_is_all_that_is_printed(tmp_path, capsys):
    log(
        tmp_path / "run", STEPS, lambda step: math.nan if step > 80 else 0.5, events=[(90, "non_finite", "σ")]
    )
    report([tmp_path / "run"], tmp_path / "page.html", json=True)
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    (verdict,) = stabilizer.diagnose(tmp_path / "run")
    assert printed == {
        "format": 1,
        "runs": [json.loads(json.dumps(asdict(verdict)), parse_constant=lambda _: None)],
    }
    assert printed["runs"][0]["advice"] == ["σ"] and (tmp_path / "page.html").exists()


def test_a_terminal_that_takes_only_ascii(tmp_path):
    log(tmp_path, STEPS, events=[(50, "collapse", "Try σReparam.")])
    command = [sys.executable, "-m", "stabilizer.cli", "report", tmp_path, "--check"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"") and rb"Try \u03c3Reparam." in done.stdout
