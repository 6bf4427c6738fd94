"""What counts as a change of code, of a file or of an object."""

import functools
import importlib
import sys
from pathlib import Path

import pytest

from ding_rlhf import fingerprints
from ding_rlhf.bonus.identity import parts_of
from ding_rlhf.bonus.schema import RLConfig
from ding_rlhf.user_code import load_object

SCRIPT = """
import functools

WEIGHT = 2
WORDS = {"good": 1}
API_KEY = "first"
calls, seen = 0, []


def count(text):
    return sum(WORDS.get(word, 0) for word in text.split())


def reward(response, bonus=3):
    global calls
    calls += 1
    seen.append(API_KEY)
    return WEIGHT * count(response) + bonus


class Scorer:
    def __init__(self, floor):
        self.floor, self.calls = floor, 0

    def __call__(self, response):
        self.calls += 1
        return max(reward(response), self.floor)


cached = functools.cache(reward)
objects = [reward, Scorer(floor=7), functools.partial(reward, bonus=8), cached, lambda response: reward(response)]
settings = {"max_iter": 5}
"""


@pytest.fixture
def load(tmp_path):
    def load(source):
        (tmp_path / "script.py").write_text(source)
        return load_object(f"{tmp_path / 'script.py'}:objects")

    return load


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("WEIGHT = 2", "WEIGHT = 4", [0, 1, 2, 3, 4]),
        ('"good": 1', '"good": 2', [0, 1, 2, 3, 4]),
        ("text.split()", "text.lower().split()", [0, 1, 2, 3, 4]),
        ("floor=7", "floor=9", [1]),
        ("max(reward", "min(reward", [1]),
        ("bonus=8", "bonus=9", [2]),
        ("response: reward", "response: -reward", [4]),
        ('"max_iter": 5', '"max_iter": 50', []),
        ('"first"', '"rotated"', []),
        ("    global calls", '    """Says more."""\n\n    global calls  # state', []),
    ],
)
def test_an_object_changes_with_the_code_and_values_that_it_uses(old, new, changed, load):
    before = list(map(fingerprints.of_object, load(SCRIPT)))
    after = list(map(fingerprints.of_object, load(SCRIPT.replace(old, new))))
    assert [place for place in range(5) if before[place] != after[place]] == changed


def test_the_state_that_a_function_keeps_is_no_change(load):
    objects = load(SCRIPT)
    before = list(map(fingerprints.of_object, objects))
    assert objects[1]("good") == 7
    assert list(map(fingerprints.of_object, objects)) == before


def test_a_function_with_no_source_is_known_by_its_bytecode():
    one, same, other = (fingerprints.of_object(eval(f"lambda response: {n}")) for n in (1, 1, 2))
    assert one == same != other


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
    before = parts_of(RLConfig.model_validate(config), {})
    Path(file).write_text(Path(file).read_text() + "x = 2\n")
    after = parts_of(RLConfig.model_validate(config), {})
    assert [name for name in before if before[name] != after[name]] == [key]
