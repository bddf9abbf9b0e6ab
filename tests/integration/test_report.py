import html
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import kit
from kit.report.live import View
from kit.runs import files
from tests.support import tiny

NASTY = "</script><script>document.title='hacked'</script><answer>[red]x[/red] \x1b[2J $a$ {{7*7}}"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture
def run(trained):
    shutil.copytree(trained.path, "run")
    return kit.Run("run")


def in_browser(page, actions=""):
    """The page's DOM after its own script, and then `actions`, have run."""
    if actions:  # the page's policy allows no script but its own
        text = re.sub(r"<meta http-equiv[^>]*>", "", page.read_text()).replace(
            "</body>", f"<script>{actions}</script></body>"
        )
        (page := Path("driven.html")).write_text(text)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [CHROMIUM, *flags, f"--user-data-dir={Path('profile').resolve()}", "--dump-dom", page.resolve().as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def rows_of(dom):
    body = re.search(r'(?s)<table id="rollouts">.*?<tbody>(.*?)</tbody>', dom)[1]
    return [list(map(html.unescape, re.findall(r"(?s)<div[^>]*>(.*?)</div>", row))) for row in body.split("</tr>")[:-1]]


@pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
def test_the_browser_shows_text_as_text_and_sorts_and_searches(run):
    lines = tiny.lines(run, "rollouts")
    lines[5]["text"] = NASTY
    files.write_lines(run.path / "rollouts.jsonl", lines)
    files.write_lines(
        run.path / "replies/after.jsonl", [line | {"text": NASTY} for line in tiny.lines(run, "replies/after")]
    )
    page = run.report()
    dom = in_browser(page)
    assert "<title>run · grpo-kit</title>" in dom and "<answer>" not in dom
    assert rows_of(dom)[5][3] == NASTY.replace("\x1b", "\\x1b")
    assert not re.search(r'(?:src|href)="(?!#)', page.read_text())

    typed = "{ const box = document.getElementById('%s'); box.value = '%s'; box.oninput(); }"
    assert [row[:2] for row in rows_of(in_browser(page, typed % ("search", "HACKED")))] == [["1", "1"]]
    sorted_step = rows_of(
        in_browser(page, typed % ("step", 2) + "document.querySelectorAll('#rollouts th')[4].click();")
    )
    expected = sorted((line["advantage"] for line in lines if line["step"] == 2), reverse=True)
    assert [float(row[4]) for row in sorted_step] == pytest.approx(expected, abs=0.006)


def test_a_hundred_thousand_rollouts_make_a_small_page_that_says_so(run):
    line = tiny.lines(run, "rollouts")[1] | {"text": "<好>" * 100}
    with (run.path / "rollouts.jsonl").open("w") as file:
        file.writelines(json.dumps(line | {"step": i // 16 + 1, "group": i // 8 % 2}) + "\n" for i in range(100_000))
    page = run.report().read_text()
    groups = json.loads(re.search(r'id="groups">(.*?)</script>', page)[1])
    assert len(page.encode()) < 10_000_000 and f"Sampled: {8 * len(groups):,} of 100,000" in page
    assert {len(group["rollouts"]) for group in groups} == {8} and groups[-1]["step"] > 6000


def test_a_crashed_run_has_a_report(cli, run):
    files.write_json(run.path / "run.json", json.loads((run.path / "run.json").read_text()) | {"status": "running"})
    (run.path / "eval.json").unlink()
    for log in ("metrics", "rollouts"):
        with (run.path / f"{log}.jsonl").open("a") as file:
            file.write('{"step": 7, "rew')
    assert cli("report", run.path).code == 0
    assert "this run has crashed" in (run.path / "report.html").read_text()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_view_obeys_neither_markup_nor_escape_codes(trained, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with View(stream) as view:
        view.phase("Training", 6)
        view.step(trained.metrics[0] | {"kl": 0.25}, NASTY)
        view.say(NASTY)
    shown = stream.getvalue()
    assert "\x1b[2J" not in shown and "[red]x[/red] \\x1b[2J" in shown and ("\x1b" in shown) == is_terminal
    assert all(
        word in shown for word in ("1/6", "left", "low_tokens", "tied", "truncated", "KL 0.25", "tokens/s", "memory")
    )
    assert ("latest: </script>" in shown) == is_terminal


@pytest.mark.torch
def test_tensorboard_gets_each_step_and_each_reward(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = kit.train(recipe.replace({"grpo.report_to": "tensorboard"}), "run", check=False)
    events = EventAccumulator(str(next(run.path.rglob("events.out.*")))).Reload().Scalars("train/rewards/low_tokens")
    assert [(e.step, e.value) for e in events] == [
        (line["step"], pytest.approx(line["reward"])) for line in run.metrics
    ]
