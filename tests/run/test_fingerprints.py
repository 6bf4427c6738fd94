"""What counts as a change of a file that a config names, or of an object that is given from Python."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.reward_model import LanguageRewardModel
from ding_rlhf.run import fingerprints
from ding_rlhf.run.fingerprints import of_object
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
    assert fingerprint() != before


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
    before = list(map(of_object, load(SCRIPT)))
    after = list(map(of_object, load(SCRIPT.replace(old, new))))
    assert [place for place in range(5) if before[place] != after[place]] == changed


def test_the_state_that_a_function_keeps_is_no_change(load):
    objects = load(SCRIPT)
    before = list(map(of_object, objects))
    assert objects[1]("good") == 7
    assert list(map(of_object, objects)) == before


SETTINGS = """
import argparse, dataclasses
import numpy as np


@dataclasses.dataclass
class Fields:
    resume: bool
    weight: float


class Plain:
    def __init__(self, weight):
        self.weight = weight


class Constants:
    iterations, weight = 5, 2.0


parsed = argparse.Namespace(resume=False, weight=2.0)
fields, plain, array = Fields(resume=False, weight=2.0), Plain(weight=2.0), np.array([2.0])
CONFIG = {"iterations": 5, "weight": 2.0}


def weighted(settings):
    return settings.weight


objects = [
    lambda: parsed.weight,
    lambda: weighted(parsed),
    lambda: fields.weight,
    lambda: weighted(fields),
    lambda: plain.weight,
    lambda: Constants.weight,
    lambda: array[0],
    lambda: CONFIG["weight"],
    lambda: CONFIG.get("weight"),
]
"""


def test_of_a_scripts_settings_only_those_that_the_code_reads_count(load):
    before = list(map(of_object, load(SETTINGS)))
    longer = SETTINGS.replace("resume=False", "resume=True").replace("5", "9")
    assert list(map(of_object, load(longer))) == before
    heavier = map(of_object, load(SETTINGS.replace("2.0", "3.0")))
    assert [now != then for now, then in zip(heavier, before, strict=True)] == [True] * 9


STATEFUL = """
import tempfile, time

cache, counts, scratch = {}, {"calls": 0, "weight": 2}, tempfile.NamedTemporaryFile()
SANDBOX, DEADLINE = scratch.name, time.time() + 3600


def reward(response):
    counts["calls"] += time.time() < DEADLINE
    cache[response] = len(SANDBOX + response)
    return cache[response] * counts["weight"]


class Novelty:
    def __init__(self):
        self.seen = set()

    def __call__(self, response):
        self.seen.add(response)
        return len(self.seen)


objects = [reward, Novelty()]
"""


def test_state_from_calls_before_training_a_temporary_file_and_a_deadline_are_no_change(load):
    before = list(map(of_object, load(STATEFUL)))
    objects = load(STATEFUL + "for item in objects:\n    item('a trial')\n")
    assert list(map(of_object, objects)) == before
    assert of_object(load(STATEFUL.replace('"weight": 2', '"weight": 3'))[0]) != before[0]


def test_a_path_beside_the_script_may_move_with_it(tmp_path):
    def fingerprint(project, file):
        (tmp_path / project).mkdir()
        source = f"import os\nWORDS = os.path.join(os.path.dirname(__file__), {file!r})\nreward = lambda: WORDS\n"
        (tmp_path / project / "script.py").write_text(source)
        return of_object(load_object(f"{tmp_path / project / 'script.py'}:reward"))

    assert fingerprint("first", "a/words") == fingerprint("moved", "a/words") != fingerprint("edited", "b/words")


def test_a_built_reward_model_is_known_by_its_files_and_not_by_its_folders_name(tmp_path):
    first, copy, other = (
        of_object(LanguageRewardModel(tiny.save(tiny.classifier(seed=seed), tmp_path / folder)))
        for seed, folder in [(1, "reward-1/model"), (1, "kept"), (2, "reward-2/model")]
    )
    assert first == copy != other


def test_a_function_with_no_source_is_known_by_its_bytecode():
    one, same, other = (of_object(eval(f"lambda response: {n}")) for n in (1, 1, 2))
    assert one == same != other


UNORDERED = """
FRUIT = {"apple", "fig", "pear", "quince"}
no_source = eval('lambda word: word in {"apple", "fig", "pear", "quince"}')
objects = [*first, *objects, lambda word: word in FRUIT, frozenset(FRUIT), no_source]
"""


def test_fingerprints_are_equal_in_another_process_and_differ_after_a_change(tmp_path):
    def in_new_process(source, hash_seed):
        (tmp_path / "script.py").write_text(source + "print(*map(of_object, objects))\n")
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True).split()

    source = f"from ding_rlhf.run.fingerprints import of_object\n{SCRIPT}first = objects\n{STATEFUL}{UNORDERED}"
    before = in_new_process(source, "1")
    assert in_new_process(source, "2") == before
    after = in_new_process(source.replace('"pear"', '"plum"'), "1")
    assert [now != then for now, then in zip(after, before, strict=True)] == [False] * 7 + [True] * 3


@pytest.mark.parametrize(
    "use",
    [
        "TABLE[response]",
        "TABLE.get(response)",
        "{}.get('a', TABLE)",
        "{}[TABLE['a']]",
        "response.split(sep=TABLE['a'])",
        "[item for item in TABLE.values()]",
        "(lambda: TABLE['a'])()",
    ],
)
def test_a_value_counts_wherever_an_expression_reads_it(use, load):
    one, other = (of_object(load(f"TABLE = {{'a': {n}}}\nobjects = lambda response: {use}\n")) for n in (1, 2))
    assert one != other


def test_built_in_rewards_whose_functions_use_each_other_have_a_fingerprint(load):
    source = (
        "from ding_rlhf.reward_model import as_reward\n"
        "other = as_reward(lambda response: len(objects.parts) * 2)\n"
        "objects = as_reward(lambda response: len(other.parts))\n"
    )
    assert of_object(load(source)) != of_object(load(source.replace("* 2", "* 3")))
