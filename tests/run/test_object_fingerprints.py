"""What counts as a change of a function or object that is given from Python."""

import pytest

import tiny
from ding_rlhf.reward_model import LanguageRewardModel
from ding_rlhf.run.object_fingerprints import of_object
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


@pytest.mark.parametrize(
    ("source", "expected"),
    [(SCRIPT, "c2ed72 a6b89b 09c9a8 c2ed72 2cd956"), (STATEFUL, "d5bd10 473130")],
    ids=["script", "stateful"],
)
def test_the_digests_that_stored_runs_hold_do_not_change(source, expected, load):
    assert [of_object(item).meaning[:6] for item in load(source)] == expected.split()
