"""Running `bench rollout`, and reading what it wrote."""

import ast
import csv
import json
from pathlib import Path

from click.testing import CliRunner

import runs
from ding_rlhf.cli import main

PROMPTS = [f"say {number} now" for number in range(10)]
FILES = ["global_stats.csv", "dispersed_stats.csv", "rollout_details.jsonl", "rollout_batches.jsonl"]


def write_prompts(prompts):
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def bench(*arguments, code=0, source="config.yaml"):
    """Run `bench rollout` in this process, check its exit code, and return its output."""
    result = CliRunner().invoke(main, ["bench", "rollout", source, *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def table(name, folder="run"):
    """Return the rows of a CSV file, checking that each cell reads the same as JSON and as a Python literal."""
    with Path(folder, name).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert all(json.loads(cell) == ast.literal_eval(cell) for row in rows for cell in row.values())
    return [{key: json.loads(cell) for key, cell in row.items()} for row in rows]


def details(folder="run"):
    return runs.lines(Path(folder, "rollout_details.jsonl"))


def summary(folder="run"):
    return json.loads(Path(folder, "rollout_summary.json").read_text())


def answers(folder="run"):
    """Return the answers by batch and prompt, checking that the tables and the summary agree with them."""
    found = [[(each["prompt_text"], each["rollouts"]) for each in batch] for batch in details(folder)]
    lengths = [[[answer["token_length"] for answer in group] for _, group in batch] for batch in found]
    assert [(row["batch_index"], row["rollout_lengths"]) for row in table(FILES[1], folder)] == list(enumerate(lengths))
    totals = [sum(map(sum, batch)) for batch in lengths]
    assert [(r["batch_index"], r["total_response_tokens"]) for r in table(FILES[0], folder)] == list(enumerate(totals))
    assert (summary(folder)["batches"], summary(folder)["response_tokens"]) == (len(found), sum(totals))
    return found


def contents(folder="run"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.name != ".lock"}
