import json
from pathlib import Path

import pytest

from ding_rlhf.config.stored import storable
from ding_rlhf.errors import InputError
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.tools.mcp_config import read_servers, unused_variables

SERVERS = {
    "local": {"command": "run", "args": ["--port", 80], "env": {"KEY": "${TEST_KEY}", "FAST": True}},
    "bare": {"url": "http://127.0.0.1:1/tools"},
    "stated": {"url": "http://127.0.0.1:1/sse", "type": "streamable-http", "headers": {"A": "Bearer ${NONE:-x}\n"}},
    "off": {"command": "never", "disabled": True},
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_and_pydata_give_the_same_servers_but_for_rl_factorys_defaults(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "007")
    (tmp_path / "a.json").write_text(json.dumps({"mcpServers": SERVERS}), encoding)
    (tmp_path / "a.pydata").write_text(f"# tools\r\n{[{'mcpServers': SERVERS}]!r}\r\n", encoding)
    for file, bare_url, is_prefixed in (("a.json", "http", False), ("a.pydata", "sse", True)):
        local, bare, stated = read_servers(tmp_path / file)
        assert (local.command, local.env) == (["run", "--port", "80"], {"KEY": "007", "FAST": "true"})
        assert (bare.transport, stated.transport, stated.headers) == (bare_url, "http", {"A": "Bearer x"})
        assert local.is_prefixed == is_prefixed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_variable_is_used_in_any_form_that_is_filled_but_not_in_a_comment(encoding, tmp_path):
    servers = {"a": {"command": "${plain}", "args": ["${env:prefixed}", "${optional:-x}"]}}
    (tmp_path / "a.pydata").write_text(f"# ${{commented}}\n{servers!r}", encoding)
    for source in (servers, tmp_path / "a.pydata"):
        assert unused_variables(source, ["plain", "prefixed", "optional", "commented"]) == ["commented"]


def test_a_server_runs_where_its_script_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("configs").mkdir()
    entries = {name: {"command": "python", "args": [f"{name}.py"]} for name in ("beside", "above")}
    Path("configs/a.json").write_text(json.dumps(entries))
    Path("configs/beside.py").touch()
    Path("above.py").touch()
    assert [server.cwd for server in read_servers("configs/a.json")] == [str(tmp_path / "configs"), str(tmp_path)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.pydata", "[open('ran', 'w')]", "is not a Python literal"),
        ("a.pydata", "[\n{'mcpServers': }]", "not a Python literal at line 2"),
        ("a.pydata", "['code_interpreter']", "but found str 'code_interpreter'"),
        ("a.json", '{"mcpServers": {},}', "not valid JSON.*A comma before the closing bracket at line 1"),
        ("a.json", " \n", "is empty"),
        ("a.pydata", "[{'a': {'command': 'x'}, 'a': {'command': 'y'}}]", "'a' is there twice"),
        ("a.json", r'{"a": {"url": "http://127.0.0.1:1", "headers": {"K": "a\u00a0b"}}}', r"'K' has .* U\+00A0"),
        ("a.json", '{"mcpServers": {}}', "no server"),
        ("a.json", '{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' is there twice"),
        ("a.json", '{"a": {"comand": "x"}}', "the server 'a': it needs either"),
        ("a.json", '{"a": {"command": "x", "args": "-v"}}', "'args' must be a list"),
        ("a.json", '{"a": {"command": "x", "env": {"K": "${UNSET_IN_TESTS}"}}}', "variable UNSET_IN_TESTS"),
        ("a.json", '{"a": {"url": "localhost:1"}}', "must begin with http"),
        ("a.json", '{"a": {"url": "http://127.0.0.1:1", "type": "ws"}}', "its type is 'ws'"),
    ],
)
def test_a_faulty_file_is_named_with_the_cause(name, text, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_servers(name)
    assert not Path("ran").exists()


def test_a_stored_config_takes_its_secrets_from_the_environment(monkeypatch):
    remote = {"url": "http://127.0.0.1:1/mcp?key=hush", "headers": {"X-Key": "hush", "B": "Bearer ${KEY}"}}
    given = {"mcpServers": {"a": {"command": "x", "env": {"KEY": "hush", "C": "${C:-hush}"}}, "b": remote}}
    stored = storable(given, "env.mcp")
    assert "hush" not in json.dumps(
        [stored, storable({"mcpServers": {"c": {"url": "http://127.0.0.1:1/hush/sse"}}}, "env.mcp")]
    )
    for name, value in (
        dict.fromkeys(["KEY", "MCP_A_KEY", "MCP_A_C", "MCP_B_X_KEY"], "hush") | {"MCP_B_URL": remote["url"]}
    ).items():
        monkeypatch.setenv(name, value)
    assert read_servers(stored) == read_servers(given)


def test_a_key_in_a_urls_path_is_hidden():
    url = "http://127.0.0.1:1/api/0123456789abcdef/streamable"
    read_servers({"hosted": {"url": url}})
    assert hide_secrets(f"401 for {url}") == "401 for http://127.0.0.1:1/api/<hidden>/streamable"
    assert hide_secrets("no such key 0123456789abcdef") == "no such key <hidden>"
