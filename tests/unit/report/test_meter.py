"""Progress in `kit check` and `kit eval`."""

import io
import json
import re
from types import SimpleNamespace

import pytest

from kit.report import meter
from tests import scripted
from tests.support import tiny


@pytest.mark.parametrize(("command", "total"), [("check", 8 * 4), ("eval", 4 * 5)])
def test_a_pipe_gets_counts_and_the_time_left_and_json_stays_json(cli, model, monkeypatch, tmp_path, command, total):
    scripted.install(monkeypatch)
    monkeypatch.setattr(meter, "_SECONDS_IN_A_PIPE", 0)
    result = cli(command, tiny.recipe_file(tmp_path, model), "--json")
    assert json.loads(result.out)
    assert re.search(rf"(?s)Loading .* 1/{total}  \d:\d\d:\d\d left\n.* {total}/{total}\n", result.err)
    assert "\x1b" not in result.err


def test_a_terminal_gets_one_line_which_is_then_cleared(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(meter, "_SECONDS_IN_PLACE", 0)
    stream = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    shown = meter.Meter(stream)
    shown.phase("Loading"), shown.tick(), shown.close()
    lines = [re.sub(r"\x1b\[\??\d*\w", "", line) for line in stream.getvalue().split("\r")]
    assert [line[:10] for line in lines] == ["Loading...", "Loading  0", "", ""]


def test_a_notebook_gets_one_display(monkeypatch):
    updates = []
    monkeypatch.setattr(meter, "in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", lambda *_, **__: SimpleNamespace(update=updates.append))
    with meter.metering() as shown:
        shown.phase("Loading <b>")
    assert (updates[0].data, updates[-1].data) == ("Loading &lt;b&gt;...", "")
