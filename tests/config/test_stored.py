"""Whole runs with secrets planted everywhere: none may reach a file or the output."""

import json
import logging
import re
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import runs
import tiny
from ding_rlhf import InputError, redaction
from ding_rlhf.bonus import PPOF
from ding_rlhf.cli import main

SERVER = str(Path(__file__).parents[1] / "tools" / "server.py")
CODE = """
import os, signal

def score(response, api_key, db, pin, note="", fails=False):
    if fails:
        raise ConnectionError(f"{db} refuses {api_key} with {pin}")
    assert type(pin) is int and "${" not in api_key + db + note
    return sum(map(response.count, "aeiou")) / 4

def step(headers, stops=False):
    assert "${" not in headers["Authorization"]
    return lambda ctx: stops and os.kill(os.getpid(), signal.SIGTERM)

def look_up(key: str = "") -> str:
    '''Looks something up.'''
    raise PermissionError(f"not allowed: {os.environ['LOOKUP_TOKEN']}")

def parse(text):
    return [{"name": "look_up"}]
"""
SECRETS = {
    "DING_RLHF_REWARD_API_KEY": "planted-in-args",
    "DING_RLHF_REWARD_DB_PASSWORD": "planted-in-dsn",
    "DING_RLHF_REWARD_PIN": "73195046",
    "DING_RLHF_REWARD_NOTE": "sk-" + "planted0in0an0innocent0name",
    "DING_RLHF_EVAL_REWARD_API_KEY": "planted-in-eval",
    "DING_RLHF_EVAL_REWARD_DB_KEY": "planted-in-query",
    "DING_RLHF_EVAL_REWARD_PIN": "64059137",
    "DING_RLHF_MIDDLEWARE_HEADERS_AUTHORIZATION": "planted-in-header",
    "DING_RLHF_CHAT_TEMPLATE_KWARGS_ACCESS_TOKEN": "planted-in-kwargs",
}
PLANTED = re.compile(rb"planted[-0]in|73195046|64059137")


@pytest.fixture
def planted(config, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ding_rlhf")
    Path("mine.py").write_text(CODE)
    key, password, pin, note, eval_key, query, eval_pin, header, kwarg = SECRETS.values()
    args = {"api_key": key, "db": f"postgres://me:{password}@localhost/db", "pin": int(pin), "note": note}
    eval_args = {"api_key": eval_key, "db": f"http://localhost/v1?key={query}", "pin": int(eval_pin)}
    return config | {
        "max_iter": 1,
        "reward": [{"function": "mine.py:score", "args": args}],
        "eval": {"freq": 1, "reward": [{"function": "mine.py:score", "args": eval_args}]},
        "middleware": [{"use": "mine.py:step", "args": {"headers": {"Authorization": f"Bearer {header}"}}}],
        "system_prompt": "be brief",
        "chat_template": "{% if access_token %}{% endif %}" + tiny.TEMPLATE,
        "chat_template_kwargs": {"access_token": kwarg},
        "log": {"rollouts": True, "tensorboard": True},
    }


@pytest.fixture
def command(caplog, monkeypatch):
    """Runs a command as a new process would, knowing no secret, and returns all its output, which must have none."""

    def run(*arguments, code=0):
        monkeypatch.setattr(redaction, "_known", {})
        monkeypatch.setattr("ding_rlhf.config.stored._written", {})
        caplog.clear()
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        output = done.output + caplog.text
        assert done.exit_code == code, output
        assert not PLANTED.search(output.encode()), output
        return output

    return run


def leaks(folder="run"):
    return [str(file) for file in Path(folder).rglob("*") if file.is_file() and PLANTED.search(file.read_bytes())]


def test_a_run_resumes_from_the_environment_and_no_secret_is_stored_or_shown(planted, command, monkeypatch):
    Path("config.yaml").write_text(yaml.safe_dump(planted))
    started = command("train", "config.yaml")
    assert all(name in started for name in SECRETS)
    command("report", "run")
    command("export", "run", "run/exported")

    refusal = command("train", "run", "--resume", "max_iter=2", code=2)
    assert set(re.findall(r"DING_RLHF_\w+", refusal)) == set(SECRETS)
    with pytest.raises(InputError, match="DING_RLHF_REWARD_API_KEY"):
        PPOF(cfg="run/config.yaml", resume=True)
    assert "MIDDLEWARE" not in command("evaluate", "run", code=2)

    rotated = command("train", "config.yaml", "--resume", "max_iter=2", "reward.0.args.api_key=planted-in-rotation")
    assert re.findall(r"The resumed run (\w+ \S+)", rotated) == ["changes max_iter"]
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    resumed = command("train", "run", "--resume", "max_iter=3")
    assert re.findall(r"The resumed run (\w+ \S+)", resumed) == ["changes max_iter"]
    command("evaluate", "run")
    command("report", "run")
    assert [row["iter"] for row in runs.lines("run/metrics.jsonl")] == [0, 1, 2, 3]
    assert leaks() == []


def test_a_reward_that_fails_quoting_its_secrets_gives_none_away(planted, command):
    Path("config.yaml").write_text(yaml.safe_dump(planted))
    output = command(
        "train", "config.yaml", "reward.0.args.fails=true", code=75
    )  # a ConnectionError is a fault of a service
    assert "postgres://me:<hidden>@localhost/db refuses <hidden> with <hidden>" in output
    assert "refuses <hidden>" in Path("run/run.log").read_text()
    assert leaks() == []


def test_the_advice_to_resume_has_references_in_place_of_secrets(planted, command):
    Path("config.yaml").write_text(yaml.safe_dump(planted))
    overrides = ["max_iter=2", "middleware.0.args.stops=true", "reward.0.args.api_key=planted-in-override"]
    output = command("train", "config.yaml", *overrides, code=143)
    assert "'reward.0.args.api_key=${DING_RLHF_REWARD_API_KEY}' --resume" in output
    assert leaks() == []


def test_a_run_that_stored_its_secrets_shows_none_in_its_report_or_resume(planted, command):
    PPOF(cfg=planted).train()
    stored = Path("run/config.yaml").read_text()
    for name, value in SECRETS.items():
        stored = stored.replace(f"${{{name}}}", value).replace(f"${{{name}:int}}", value)
    Path("run/config.yaml").write_text(stored)  # as earlier releases wrote it
    command("report", "run")
    assert leaks() == ["run/config.yaml"]
    command("train", "run", "--resume", "max_iter=2", "reward.0.args.api_key=planted-in-rotation")
    assert leaks() == []


def test_a_tools_error_and_a_servers_arguments_give_no_secret_away(planted, command, monkeypatch):
    monkeypatch.setenv("LOOKUP_TOKEN", "planted-in-environment")
    launcher = f"import runpy, sys; del sys.argv[1:]; runpy.run_path({SERVER!r}, run_name='__main__')"
    server = {"command": sys.executable, "args": ["-c", launcher, "--token", "planted-in-argv"]}
    env = {"tools": ["mine.py:look_up"], "mcp": {"test": server}, "parser": "mine.py:parse", "max_turns": 2}
    Path("config.yaml").write_text(json.dumps(planted | {"env": env | {"describe_tools": False}}))
    assert "MCP_TEST_TOKEN" in command("train", "config.yaml")
    command("report", "run")
    assert "not allowed: <hidden>" in runs.lines("run/rollouts.jsonl")[0]["turns"][1]["content"]
    assert leaks() == []
