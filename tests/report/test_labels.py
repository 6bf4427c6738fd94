"""What the report, the model card, the diagnosis and the dashboards say beside an evaluation's score."""

import json

import pytest

import tiny
from ding_rlhf.diagnosis import diagnose
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.middleware import health_check, online_logger
from ding_rlhf.report import write_report
from ding_rlhf.run.model_card import ModelCard
from made_up_runs import data_of, metrics, words_of, write

RANKING = {"accuracy": 0.36, "accuracy/low": 0.2, "accuracy/high": 0.55, "length/accuracy": 0.82}
RANKING |= {"length/advantage": 0.46, "length/advantage/low": 0.2, "length/advantage/high": 0.7}


def evaluated(logged, **more):
    more = {f"eval/data/{name}": value for name, value in more.items()}
    return [row | more if "eval/reward/mean" in row else row for row in logged]


def falling(**more):
    """The evaluation's score drops after iteration 20, while the training reward rises."""
    scores = {"eval/reward/mean": lambda n: 1.0 if n <= 20 else 0.0, "eval/reward/std": lambda n: 0.1}
    return evaluated(metrics(**scores)[1:], rows=16, **more)


def card_after(evaluation, folder):
    card = ModelCard()
    card.record(OnlineRLContext(metrics={f"eval/{name}": value for name, value in evaluation.items()}))
    tiny.save(tiny.lm("gpt2"), folder)
    card.write(folder)
    return (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("counts", "data", "note"),
    [
        ({"rows": 16, "also_trained": 0}, {}, ""),
        ({"rows": 16, "also_trained": 16}, {}, "on training prompts"),
        ({"rows": 16, "also_trained": 3}, {"eval": "b.jsonl"}, "3 of 16 are training prompts"),
        ({"rows": 16}, {"eval": None}, "on training prompts"),  # as earlier releases logged it
        ({"rows": 16}, {"eval": "a.jsonl"}, "on training prompts"),
        ({"rows": 16}, {"eval": "b.jsonl"}, ""),
    ],
)
def test_the_report_calls_a_score_held_out_only_if_it_is(counts, data, note, tmp_path):
    config = {"data": {"train": "a.jsonl", **data}}
    page = write_report(write(tmp_path / "a", evaluated(metrics(), **counts), config=config, samples=[("p", 0, 1)]))
    words = words_of(page)
    assert ("held-out" in words.lower()) == (not note)
    assert (f"from 0.100; {note}</dd>" in words) == ("training prompts" in words) == bool(note)
    assert data_of(page)["runs"][0]["trainingNote"] == data_of(page)["pairs"][0]["trainingNote"] == note


@pytest.mark.parametrize(("shared", "words"), [(0, "(held out;"), (16, "(on training prompts;")])
def test_the_diagnosis_says_which_prompts_the_score_fell_on(shared, words):
    (finding,) = diagnose(falling(also_trained=shared))
    assert (finding.name, words in finding.seen, "held" in finding.title) == ("overoptimisation", True, False)


@pytest.mark.parametrize(("shared", "heading"), [(0, "In evaluation:"), (16, "In evaluation (on training prompts):")])
def test_the_card_says_when_its_scores_are_on_training_prompts(shared, heading, tmp_path):
    assert heading in card_after({"reward/mean": 0.5, "data/rows": 16, "data/also_trained": shared}, tmp_path)


@pytest.mark.parametrize("shared", [0, 16])
def test_a_dashboard_has_a_note_beside_scores_on_training_prompts(shared, tmp_path):
    with Task().start(OnlineRLContext()) as task:
        task.use(lambda ctx: ctx.metrics.update({"eval/data/rows": 16, "eval/data/also_trained": shared}))
        task.use(online_logger(tmp_path))
        task.run(1)
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert (b"on training prompts" in events.read_bytes()) == bool(shared)


def test_an_accuracy_is_shown_with_its_interval_and_what_beats_it(tmp_path):
    rows = [{"iter": 1, "loss": 1.0, **{f"eval/{name}": value for name, value in RANKING.items()}}]
    for text in (words_of(write_report(write(tmp_path / "a", rows))), card_after(RANKING, tmp_path / "model")):
        assert text.count("(95% interval 0.20 to 0.55)") == 2  # beside the figure, and in the verdict
        assert "does better than the model: 0.82 against 0.36" in text


def test_the_report_lists_a_resumes_changes_and_compares_no_scores_across_a_new_scale(tmp_path):
    folder = write(tmp_path / "a", falling(), samples=[("p", 1, 0)])
    (folder / "eval" / "summary.json").write_text('{"iter": 40}')
    assert "Training reward rises" in words_of(write_report(folder))
    change = {"iter": 20, "key": "reward", "change": "changes reward.0.weight from 1 to 0", "new_scale": True}
    (folder / "changes.jsonl").write_text(json.dumps(change) + "\n")
    page = write_report(folder)
    assert "<td>20</td><td>It changes reward.0.weight from 1 to 0.</td>" in words_of(page)
    assert "No sign of trouble" in words_of(page)
    assert "<dt>Held-out reward</dt><dd><b>0</b> from 0</dd>" in words_of(page)
    assert "do not compare" in data_of(page)["pairs"][0]["absent"]


@pytest.mark.parametrize("is_new_scale", [False, True])
def test_the_log_warns_of_no_fall_across_a_new_scale(is_new_scale, caplog):
    rows = falling()
    with Task().start(OnlineRLContext()) as task:

        def replay(ctx):
            if is_new_scale and ctx.iteration == 21:
                task.emit("new_scale", ctx)
            ctx.metrics.update(rows[ctx.iteration - 1])

        task.use(replay)
        task.use(health_check())
        task.run(len(rows))
    assert ("overoptimisation" in caplog.text) != is_new_scale


def test_prompts_that_are_skipped_count_as_overlong():
    counts = {"tokens/prompt": lambda n: 9, "data/rows": lambda n: 4, "data/skipped": lambda n: 5}
    (finding,) = diagnose(metrics(**counts))
    assert finding.seen.endswith("cut or skipped: 0 and 5 of 9.")
