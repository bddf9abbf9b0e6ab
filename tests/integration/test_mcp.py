"""Tools from a real MCP server, and tools given as a schema with a function."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import cloudpickle
import psutil
import pytest

import kit
from kit.data.mapping.tool_schemas import all_schemas
from kit.execution.mcp_client import ServerLost
from kit.execution.scheduler import run
from kit.rollouts.instance import Instance
from kit.runs.folder import RunFolder
from kit.runs.snapshot import changes_since, snapshot
from kit.support.errors import UsageError
from tests import scripted
from tests.support import tiny

SERVER = str(Path(tiny.__file__).with_name("mcp_server.py"))
KEY = "plainlettersonly"
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
BARE = {"name": "double", "description": "Twice x.", "parameters": POINT}


def double(x):
    """Twice x."""
    return 2 * x


def outcomes(recipe, *calls):
    async def called():
        instance = Instance(recipe, {}, anyio.Semaphore(1))
        results = [await instance.call(*call) for call in calls]
        return [f"Error: {each.error}" if each.error else each.value for each in results]

    return run(called)


def servers():
    return [child for child in psutil.Process().children() if child.status() != "zombie" and SERVER in child.cmdline()]


@pytest.mark.parametrize(
    "given",
    [(BARE, double), [({"type": "function", "function": BARE}, double)], [[(POINT, double)]]],
)
def test_a_schema_with_a_function(recipe, given):
    recipe = recipe.replace(tools=given)
    assert all_schemas(recipe) == [{"type": "function", "function": BARE}]
    assert outcomes(recipe, ("double", {"x": 2}), ("double", {"x": "2"}), ("double", {})) == [
        4,
        "Error: x: '2' is not of type 'integer'.",
        "Error: 'x' is a required property.",
    ]
    edited = recipe.replace(tools=[(BARE | {"description": "Other."}, double)])
    assert changes_since(snapshot(recipe), snapshot(edited))[0].startswith("tools.double")


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (lambda: [BARE], "a schema and no function"),
        (lambda: [({"parameters": POINT}, double)], "A tool's schema is JSON"),
        (lambda: [(BARE | {"parameters": POINT["properties"]}, double)], "A tool's schema is JSON"),
        (lambda: [(BARE | {"name": "two words"}, double)], "a name that the model can call"),
        (lambda: kit.tools.mcp("python 'server.py"), "Close any quotes"),
        (lambda: kit.tools.mcp("server", headers={"A": "b"}), "headers with a URL"),
        (lambda: kit.tools.mcp("server", env={"TOKEN": None}), "needs text for TOKEN"),
        (lambda: kit.tools.mcp("./absent --token abcdefghij"), r"--token \[redacted\]` did not start \(FileNotFound"),
        (lambda: kit.tools.mcp(["sh", "-c", "echo no config >&2"]), "(?s)did not start.*its log:\nno config"),
        (lambda: kit.tools.mcp(["sh", "-c", "cat >/dev/null"], timeout=0.1), "timeout of 0.1 s"),
    ],
)
def test_tools_that_cannot_be_used_are_refused(recipe, tools, message):
    with pytest.raises(UsageError, match=message):
        recipe.replace(tools=tools())


@pytest.mark.usefixtures("no_charts")
def test_a_run_stops_when_its_server_dies_and_resumes(recipe, monkeypatch, tmp_path):
    script = scripted.install(monkeypatch)
    call = "<tool_call>\n" + json.dumps({"name": "maths.add-x", "arguments": {"a": {"x": 1}}}) + "\n</tool_call>"

    def write(chat, request, _):
        if len(script.backwards) == 1 and is_doomed:
            (tmp_path / "die").touch()
        return [*chat.rough_ids("Two" if chat.decode(request.token_ids).count("tool_response") > 1 else call), 2]

    script.write, is_doomed = write, True
    tools = kit.tools.mcp([sys.executable, SERVER], env={"SHOP_TOKEN": KEY}, cwd=tmp_path)
    assert not servers()
    grpo = kit.GRPO(steps=2, group_size=2, prompts_per_step=1, max_prompt_tokens=1500, max_new_tokens=400, max_turns=2)
    grpo = grpo.replace(skip_zero_advantage=False, learning_rate=1e-3)
    recipe = recipe.replace({"data.held_out": 0}, tools=[tools, (BARE, double)], grpo=grpo)
    with pytest.raises(ServerLost, match=r"(?s)stopped answering.*--resume.*called with \[redacted\]"):
        kit.train(recipe, tmp_path / "run", check=False)
    assert len(script.backwards) == 1

    (tmp_path / "die").unlink()
    is_doomed, sent = False, cloudpickle.loads(cloudpickle.dumps(recipe))
    done = kit.train(sent, tmp_path / "run", resume=True, check=False)
    assert len(script.backwards) == 2
    assert [line["messages"][1]["content"] for line in tiny.lines(done, "rollouts")] == ["2"] * 4
    info = RunFolder(tmp_path / "run").info()
    added = info.tools[1]["function"]
    assert (added["name"], added["description"], added["parameters"]["properties"]["a"]) == ("maths.add-x", "", POINT)
    assert not [file for file in (tmp_path / "run").rglob("*.*") if KEY.encode() in file.read_bytes()]
    for server in servers():
        server.kill()


def test_a_server_over_http(recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url, number = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp", listening.fileno()
        command = [sys.executable, SERVER, str(number)]
        server = subprocess.Popen(command, pass_fds=[number], cwd=tmp_path, env={"SHOP_TOKEN": KEY})
    try:
        with pytest.raises(ServerLost, match=r"cannot be reached.*headers"):
            kit.tools.mcp(url)
        with pytest.raises(UsageError, match="Did you mean 'act'"):
            kit.tools.mcp(url, headers={"X-Api-Key": KEY}, only="acts")
        recipe = recipe.replace(tools=kit.tools.mcp(url, headers={"X-Api-Key": KEY}))
        assert outcomes(recipe, *[("act", {"how": how}) for how in ("fail", "raise", "image", "\ud83d")]) == [
            "Error: bad key [redacted]",
            "Error: not like that",
            '[image, not shown: image/png]\n{"width": 1}',
            "Error: the arguments cannot be sent as JSON.",
        ]
        hasty = recipe.replace({"grpo.tool_timeout": 0.1})
        assert outcomes(hasty, ("act", {"how": "wait"})) == ["Error: no answer within 0.1 s"]
        (tmp_path / "busy").touch()
        with pytest.raises(ServerLost, match="stopped answering"):
            outcomes(recipe, ("act", {}))
        assert outcomes(recipe, ("maths.add-x", {"a": {"x": 2}, "b": None})) == ["3"]

        quick = hasty.replace(tools=kit.tools.mcp(url, headers={"X-Api-Key": KEY}, timeout=2))
        with pytest.raises(ServerLost, match=r"stopped answering \(no answer within its timeout"):
            outcomes(quick, ("act", {"how": "freeze"}))
        server.kill()
        with pytest.raises(ServerLost, match="stopped answering"):
            outcomes(recipe, ("act", {}))
    finally:
        server.kill()
        server.wait()
