"""Turns a file in SQuAD's form, such as XQuAD's, into passages.jsonl, train.jsonl and test.jsonl.

python -m dizoo.search.squad xquad.en.json FOLDER
"""

from __future__ import annotations

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

from ding_rlhf import InputError
from ding_rlhf.data import read_tables

_TEST_EVERY = 5  # passages; a passage's questions stay together


def convert(source: str, folder: Path) -> dict[str, int]:
    """Write the three files. Return their row counts, and the count of unanswerable questions, which are left out."""
    files: dict[str, list[dict[str, Any]]] = {"passages": [], "train": [], "test": [], "unanswerable": []}
    for table in read_tables(source):
        for index in range(len(table.rows)):
            try:
                article = table.rows[index]
                for paragraph in article["paragraphs"]:
                    title = str(article.get("title") or "").replace("_", " ") or None
                    files["passages"].append({"title": title, "text": paragraph["context"]})
                    split = "train" if len(files["passages"]) % _TEST_EVERY else "test"
                    for asked in paragraph["qas"]:
                        answers = list(dict.fromkeys(answer["text"] for answer in asked["answers"]))
                        row = {"question": asked["question"], "answers": answers}
                        files[split if answers else "unanswerable"].append(row)
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{table.where(index)} is not an article in SQuAD's form ({error!r}).") from error
    random.Random(0).shuffle(files["test"])  # so that eval.max_rows takes a fair sample
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("passages", "train", "test"):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in files[name]))
    return {name: len(rows) for name, rows in files.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    try:
        print(", ".join(f"{count} {name}" for name, count in convert(args.source, args.folder).items()))
    except InputError as error:
        sys.exit(f"Error: {error}")
