"""What counts as a change of a file that a config names."""

import functools
import importlib
import sys
from pathlib import Path

import pytest

from ding_rlhf.config.schema import RLConfig
from ding_rlhf.run import fingerprints
from ding_rlhf.run.identity import fingerprint_config
from ding_rlhf.user_code import load_object


def test_a_module_counts_with_the_files_of_its_package_that_it_imports(tmp_path, monkeypatch):
    (package := tmp_path / "my_rewards").mkdir()
    sources = {"__init__": "", "main": "from . import near\nscore = 1\n", "near": "from my_rewards.far import x\n"}
    for name, source in (sources | {"far": "x = 1\n", "unused": ""}).items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "my_rewards", importlib.import_module("my_rewards"))
    fingerprint = functools.partial(fingerprints.of_reference, "my_rewards.main:score")
    before = fingerprint()
    (package / "unused.py").write_text("x = 2\n")
    assert fingerprint() == before
    (package / "far.py").write_text("x = 2\n")
    assert fingerprint().meaning != before.meaning


def test_a_file_imports_the_helper_beside_it_as_that_is_now(tmp_path):
    def value(folder, number):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "its_helper.py").write_text(f"VALUE = {number}\n")
        (tmp_path / folder / "reward.py").write_text("from its_helper import VALUE\n")
        return load_object(f"{tmp_path / folder / 'reward.py'}:VALUE")

    assert [value("a", 1), value("b", 20), value("a", 300)] == [1, 20, 300]


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("server.py", "env.mcp"),
        ("beside.py", "env.mcp"),
        ("tools.py", "env.tools"),
        ("corpus/a.txt", "env.paths.corpus"),
        ("rubric.txt", "reward.0.rubric"),
        ("chat.jinja", "chat_template"),
    ],
)
def test_each_file_of_a_run_with_tools_and_a_judge_counts_under_its_key(file, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    for name in ("beside.py", "tools.py", "corpus/a.txt", "rubric.txt", "chat.jinja"):
        Path(name).write_text("x = 1\n")
    Path("server.py").write_text("import beside\n")
    server = {"command": "python", "args": ["server.py"]}
    config = {
        "model": {"actor": "any"},
        "data": {"train": "any"},
        "chat_template": "chat.jinja",
        "env": {"tools": "tools.py:x", "mcp": {"mine": server}, "paths": {"corpus": "corpus"}},
        "reward": {"judge": "j", "url": "http://localhost:1", "rubric": "rubric.txt"},
    }
    before = fingerprint_config(RLConfig.model_validate(config), {})
    Path(file).write_text(Path(file).read_text() + "x = 2\n")
    after = fingerprint_config(RLConfig.model_validate(config), {})
    assert [name for name in before if before[name] != after[name]] == [key]
