"""Nothing that the kit writes replaces a folder, a run's file or an input, and one process writes a run."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.commands.train import fork
from kit.recipe.loading import write_recipe
from kit.runs import files, lock, outputs
from kit.runs.folder import RunFolder
from kit.runs.sweep_folder import SweepFolder
from kit.support.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_charts", "home")
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "ab":
        shutil.copytree(FIXTURES / "run-format-1", f"runs/{name}")
    for name in ("mine/thesis.txt", "r.py", "rows.jsonl", "index.html"):
        files.write_text(Path(name), "<!doctype html><title>mine</title>")
    Path("to-file").symlink_to("rows.jsonl")
    Path("to-folder").symlink_to("mine")
    Path("to-run").symlink_to("runs/b")


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "write", [lambda out: kit.Run("runs/a").report(out), lambda out: kit.compare("runs/a", html=out)]
)
@pytest.mark.parametrize("out", [
    ".", "..", "~", "runs", "runs/a", "mine", "~/mine", "new/../mine", "to-folder", "to-file", "r.py", "index.html",
    "new/../r.py", "r.py/page.html", "runs/a/run.json", "runs/a/events.jsonl", "runs/a/checkpoints/page.html",
    "runs/b/report.html", "to-run/report.html", "runs/a/../b/report.html",
])  # fmt: skip
def test_a_page_replaces_nothing_else(write, out):
    before = everything()
    with pytest.raises(UsageError, match=r"Give --(out|html)"):
        write(out)
    assert everything() == before


def test_a_page_replaces_a_page_of_the_kits_but_not_another_runs_report():
    Path("link.html").symlink_to("pages/p.html")
    kit.compare("runs/a", html="~/pages/p.html")
    for out, name in (("pages/p.html", "a"), ("link.html", "b"), ("runs/a/report.html", "a"), ("runs/a/old.html", "a")):
        assert f"<title>{name} " in kit.Run(f"runs/{name}").report(out).read_text()
    assert Path("link.html").is_symlink()
    with pytest.raises(UsageError, match="belongs to the run"):
        kit.compare("runs/a", html="runs/a/report.html")


@pytest.mark.parametrize("out", ["mine", "runs", "runs/a", "r.py"])
def test_the_primitives_delete_no_folder_outside_a_run(out):
    before = everything()
    with pytest.raises(UsageError, match="in the way"), files.replacing(Path(out)) as partial:
        partial.mkdir()
    if Path(out).is_dir():
        for destroy in (files.remove, lambda path: files.write_text(path, "")):
            with pytest.raises(UsageError, match="in the way"):
                destroy(Path(out))
    assert everything() == before


def test_a_runs_folder_is_replaced_by_a_folder_alone_and_a_link_is_not_followed():
    with pytest.raises(UsageError, match="in the way"):
        files.write_text(Path("runs/a/replies"), "")
    Path("runs/a/adapter").symlink_to("../../mine")
    for name in ("replies", "adapter"):
        with files.replacing(Path("runs/a", name)) as partial:
            partial.mkdir()
        assert not any(Path("runs/a", name).iterdir())
    assert Path("mine/thesis.txt").exists()


def test_an_empty_folder_is_filled_in_place_and_keeps_what_came_meanwhile():
    (folder := Path("empty")).mkdir()
    inode = folder.stat().st_ino
    with files.filling(folder) as partial:
        (partial / "README.md").write_text("first")
    with pytest.raises(UsageError, match="meanwhile"), files.filling(folder) as partial:
        (partial / "README.md").write_text("second")
    assert (folder.stat().st_ino, [file.read_text() for file in folder.iterdir()]) == (inode, ["first"])


@pytest.mark.parametrize("out", [
    "download", "hidden", "new/../mine", "to-folder", "r.py", "r.py/run", "runs/a/adapter", "to-run/checkpoints/step-9",
])  # fmt: skip
def test_a_run_a_sweep_and_an_export_need_a_vacant_folder(recipe, out):
    files.write_text(Path("download/film.1.partial"), "mine")
    files.write_text(Path("hidden/.env"), "mine")
    shutil.copytree(FIXTURES / "run-format-1-stopped/run", "stopped")
    before = everything()
    for write in (
        lambda: kit.train(recipe, out, resume=True),
        lambda: kit.sweep(recipe, {}, out, seeds=2),
        lambda: kit.export("stopped", out, checkpoint="last"),
    ):
        with pytest.raises(UsageError, match="Give --out"):
            write()
    assert everything() == before


def test_locking_clears_only_the_runs_own_leftovers():
    ours = ["run.json.12.partial", "checkpoints/step-2.12.old.partial/weights", "replies/after.jsonl.12.partial"]
    theirs = ["notes.partial", "film.1.partial", "replies/notes.partial", "fork/run.json.12.partial"]
    for name in ours + theirs:
        files.write_text(Path("runs/a", name), "")
    with RunFolder("runs/a").locked():
        assert [name for name in ours + theirs if Path("runs/a", name).exists()] == theirs


def test_evaluations_of_one_second_are_all_kept_in_order():
    for n in range(3):
        RunFolder("runs/a").add_evaluation({"n": n})
    assert [files.read_json(file)["n"] for file in sorted(Path("runs/a/evals").iterdir())] == [0, 1, 2]


@pytest.mark.parametrize("field", ["data.source", "data.held_out_source", "warm_start.data.source", "model.name"])
def test_a_run_does_not_replace_what_its_recipe_reads(recipe, field):
    reading = recipe.replace({field: "to-run/held_out.jsonl"})
    outputs.require_apart(Path("runs/a"), reading)
    with pytest.raises(UsageError, match="would replace"):
        outputs.require_apart(Path("runs/b"), reading)


def test_a_run_is_not_its_own_parent():
    with pytest.raises(UsageError, match="from itself"):
        fork.find_parent(RunFolder("runs/b"), "to-run", None)


def test_a_new_recipe_replaces_no_file():
    with pytest.raises(UsageError, match="exists"):
        write_recipe(Path("r.py"), "")
    assert "mine" in Path("r.py").read_text()


def refuse_flock(monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)


@pytest.mark.parametrize("number", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("kind", [RunFolder, SweepFolder])
def test_a_second_writer_is_kept_out(monkeypatch, kind, number):
    if number:
        refuse_flock(monkeypatch, number)
    with kind("new").locked():
        assert lock.is_locked(Path("new"))
        with pytest.raises(UsageError, match="Another process"), kind("new").locked():
            pass
    assert not lock.is_locked(Path("new")) and RunFolder("new").is_empty()


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_without_flock_a_killed_run_is_crashed_and_can_be_taken_over(monkeypatch, is_elsewhere):
    refuse_flock(monkeypatch, errno.ENOLCK)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1.0)
    run = RunFolder(shutil.copytree(FIXTURES / "run-format-1", "runs/a", dirs_exist_ok=True))
    run.update(status="running")
    code = (
        f"import socket; {'socket.gethostname = lambda: str(1)' if is_elsewhere else ''}\n"
        "import filelock; lease = filelock.SoftFileLease('runs/a/.lease', lease_duration=1.0)\n"
        "lease.acquire(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        if not is_elsewhere:
            holder.send_signal(signal.SIGSTOP)
            os.utime("runs/a/.lease", (0, 0))
        status = run.status()
        holder.kill()
    assert status == "running"
    if is_elsewhere:
        assert run.status() == "running"
        os.utime("runs/a/.lease", (0, 0))
    assert run.status() == "crashed"
    with run.locked():
        assert run.status() == "running"
