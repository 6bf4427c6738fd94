import csv
import gzip
import io
import json
import logging
import subprocess
import sys

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf import errors
from ding_rlhf.data import PromptSet
from ding_rlhf.data.containers import read_plain_text
from ding_rlhf.data.layouts import row_set
from ding_rlhf.data.readers.csv_rows import read_csv
from ding_rlhf.data.readers.files import CHUNK
from ding_rlhf.data.readers.json_rows import read_json
from ding_rlhf.data.readers.table import MAX_NESTING, MAX_ROW_BYTES
from ding_rlhf.errors import InputError

ROWS = [
    {"prompt": " café, or tea?", "code": "007"},
    {"prompt": 'say "hi"\nthen; stop', "code": "1.50"},
    {"prompt": "NA", "code": ""},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def delimited(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=max(2, len(rows) // 3))
    return out.getvalue()


def columns(source, **options):
    return [row.columns for row in PromptSet(source, **options)]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


TEXTS = {
    "a.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS).replace("\n", "\n \n"),
    "array.jsonl": json.dumps(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.txt": jsonl(ROWS),
    "a.csv": delimited(ROWS),
    "semicolons.csv": "sep=;\n" + delimited(ROWS, ";") + ";\n\n",
    "titled.csv": "Our prompts, May\n,\n" + delimited(ROWS),
    "joined.csv": delimited(ROWS[:1]) + delimited(ROWS[1:]),
    "a.tsv": delimited(ROWS, "\t"),
    "tabs.txt": delimited(ROWS, "\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_however_it_was_saved(write, name):
    for saving, save in SAVINGS.items():
        assert columns(write(name + ".gz" * (saving == "gzip"), save(TEXTS[name]))) == ROWS, saving


def test_parquet_datasets_and_rows_in_memory(write, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    splits.save_to_disk(tmp_path / "saved")
    files = [write("a.parquet", parquet(ROWS)), write("a.parquet.gz", gzip.compress(parquet(ROWS))), tmp_path / "saved"]
    for source in [*files, ROWS, dataset.with_format("numpy"), splits, dataset.to_pandas(), dataset.data.table]:
        assert columns(source) == ROWS
    assert columns(tmp_path / "saved", held_out=True) == ROWS[:1]


def test_a_hub_id_may_name_a_subset_and_a_split(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: [{"prompt": repr((*names, split))}])
    assert PromptSet("someone/sums-v0.1:main#test")[0].prompt == "('someone/sums-v0.1', 'main', 'test')"


def test_folders_globs_and_lists(write, tmp_path):
    files = [write("d/1.jsonl", jsonl(ROWS[:1])), write("d/more/2.csv", delimited(ROWS[1:]))]
    write("d/README.txt", "about")
    write("d/.hidden.jsonl", "{")
    for source in (tmp_path / "d", f"{tmp_path}/d/**/[12].*", files):
        assert columns(source) == ROWS


def test_a_folder_keeps_its_splits_apart(write, tmp_path):
    write("d/hh_train.json", json.dumps(ROWS[:2]))
    write("d/hh_valid.json", json.dumps(ROWS[2:]))
    assert columns(tmp_path / "d") == ROWS[:2]
    assert columns(tmp_path / "d", held_out=True) == ROWS[2:]


def test_lines_end_only_at_a_line_feed(write):
    rows = PromptSet(write("a.txt", " one\u2028two \n\n\u00a0\nthree, 007"))
    assert [(row.prompt, row.origin[-5:]) for row in rows] == [(" one\u2028two", "row 1"), ("three, 007", "row 4")]


def test_plain_text_may_begin_like_a_table(write):
    for line in ("Question, please", '["a", "b"] is which type?', "[INST] hi"):
        assert PromptSet(write("a.txt", f"{line}\nmore"))[0].prompt == line


def test_tables_as_people_type_them(write):
    assert columns(write("a.csv", "Prompt\nso, then\n")) == [{"Prompt": "so, then"}]
    assert columns(write("b.csv", 'prompt, code\nhi, "0,7"\n')) == [{"prompt": "hi", "code": "0,7"}]
    joined = "prompt,code\na,1\n".encode("utf-8-sig") + '"prompt","code"\nb,2\n'.encode("utf-8-sig")
    assert columns(write("c.csv", joined)) == [{"prompt": "a", "code": "1"}, {"prompt": "b", "code": "2"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}', "row 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "c"}', "row 1: not valid JSON"),
        ("a.jsonl", '{"promt": "a"}\n{"prompt": "c"}', "row 1: there is no 'prompt' column.*Did you mean 'promt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 7}', "row 2: 'prompt' must be text"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}', "row 2: 'prompt' is empty"),
        ("a.jsonl", '{"prompt": "a"}\nnull', "row 2: expected an object"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "row 1: .*surrogate"),
        ("a.jsonl", '{"prompt": "é"}\n'.encode() + b'{"prompt": "\xe9"}', "row 2: the bytes are not UTF-8"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "row 1: .*could both be"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "row 2: not valid JSON .* at line 3, column 11"),
        ("a.json", '[{"prompt": "a"}', "row 1: .*ends before the closing"),
        ("a.json", '```json\n["a"]\n```', "row 1: .*Markdown fence"),
        ("a.json", '[{"prompt": "a",}]', "row 1: .*comma before the closing bracket"),
        ("a.json", "[]", "is empty"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "cannot be read"),
        ("a.csv", 'prompt,code\n"a\nb",1\nso, then,2\n', "row 4: the header has 2 cells, but this row has 3"),
        ("a.csv", 'prompt,code\na,1\n"b,2\nc,3\n', "row 3: a quote is not closed"),
        ("a.csv", "prompt,prompt\na,b\n", "row 1: two columns are named"),
        ("a.csv", "ask,type\nwhy,question\nhow,other\n", "row 2: there is no 'prompt' column"),
        ("a.csv", "Question\n\nquestion,answer\nwhy,so\n", "row 3 looks like the header, but so does 'Question'"),
        ("a.txt", "prompt;answer\nwhy;so\n", "holds CSV or JSON"),
        ("a.txt", '[\n {\n  "prompt": "a"\n }\n]', "holds CSV or JSON"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x00", "compressed, and not with gzip"),
        ("a.parquet", "prompt\n", "not a readable Parquet"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_broken_file_is_named_with_row_and_cause(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        PromptSet(write(name, content))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"prompt": "a"}\n{"prompt": "%s"}'), ("a.json", '["a", "%s"]'), ("a.csv", "prompt\n%s")],
)
def test_a_row_past_the_size_limit_is_refused(write, name, form):
    with pytest.raises(InputError, match="row 2: the row is larger than the limit of 16 MB"):
        PromptSet(write(name, form % ("x" * (MAX_ROW_BYTES + 1))))


@pytest.mark.parametrize("form", ['{"prompt": "a"}\n%s', '["a", %s]'])
def test_a_row_past_the_nesting_limit_is_refused(write, form):
    def nested(depth):
        return write("a.json", form % f'{{"prompt": "b", "x": {"[" * depth}{"]" * depth}}}')

    assert len(PromptSet(nested(MAX_NESTING - 1))) == 2
    for depth in (MAX_NESTING, 100_000):
        with pytest.raises(InputError, match="row 2: the row is nested deeper"):
            PromptSet(nested(depth))


@pytest.mark.parametrize(
    ("name", "spell"), [("a.jsonl", jsonl), ("a.json", json.dumps), ("a.csv", delimited), ("a.parquet", parquet)]
)
def test_a_large_file_is_mapped_and_checked_as_it_is_read(write, monkeypatch, caplog, name, spell):
    rows = [{"prompt": f"é{number}\n" * 4000, "code": f"{number:04}"} for number in range(CHUNK // 20_000)]
    rows[150]["prompt"] = ""
    path = write(name, spell(rows))
    with pytest.raises(InputError) as at_once:
        PromptSet(path)
    monkeypatch.setattr(row_set, "CHECKED_WHOLE", 100)
    with caplog.at_level(logging.INFO, "ding_rlhf"):
        prompts = PromptSet(path)
    assert "checked only when they are read" in caplog.text
    assert [prompts[index].columns for index in (0, 151, len(rows) - 1)] == [rows[0], rows[151], rows[-1]]
    with pytest.raises(InputError) as on_reading:
        prompts[150]
    assert str(on_reading.value) == str(at_once.value)


def test_reading_json_imports_nothing_heavy(write):
    code = (
        f"import sys, ding_rlhf.data; ding_rlhf.data.PromptSet({str(write('a.jsonl', jsonl(ROWS)))!r}); "
        "print({'torch', 'transformers', 'pyarrow', 'pandas', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


CELLS = st.text(st.sampled_from('ab,;\t|"\\[]{}\n é\u2028😀'), max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | CELLS, lambda v: st.lists(v) | st.dictionaries(CELLS, v), max_leaves=6
)


@given(st.lists(st.fixed_dictionaries({"prompt": VALUES}), min_size=1, max_size=4), st.sampled_from([None, 1]))
def test_json_round_trips(rows, indent):
    for text in (jsonl(rows), json.dumps(rows, indent=indent, ensure_ascii=False)):
        assert list(read_json("f", text.encode()).rows) == rows


@given(st.lists(st.fixed_dictionaries({"prompt": CELLS, "b": CELLS}), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_csv_round_trips(rows, delimiter):
    table = read_csv("f", delimited(rows, delimiter).encode(), {"prompt"})
    assert list(table.rows) == [row for row in rows if "".join(row.values()).strip()]


@given(st.lists(CELLS, max_size=6).map("".join))
def test_any_text_gives_rows_or_an_input_error(text):
    assert list(read_plain_text("f", text.encode()).rows) == [
        line.rstrip(" \t") for line in text.split("\n") if line.strip()
    ]
    for read in (
        lambda: read_json("f", text.encode()),
        lambda: read_csv("f", f"prompt,b\n{text}".encode(), {"prompt"}),
    ):
        try:
            table = read()
            assert len(list(table.rows)) == len(table.rows)
        except InputError:
            pass


def folder_of(tmp_path, *names):
    for name in names:
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    return tmp_path


def test_evaluation_does_not_fall_back_to_the_training_rows(tmp_path):
    with pytest.raises(InputError, match=r"no validation or test files: train\.jsonl is named for the 'train' split"):
        PromptSet(folder_of(tmp_path, "train.jsonl", "more.jsonl"), held_out=True)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list([{"prompt": "q"}]))
    splits.save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match=r"no validation or test split, only: train\. Pass one split"):
        PromptSet(splits, held_out=True)
    with pytest.raises(InputError, match=r"only: train\. .* as in .*saved/train"):
        PromptSet(tmp_path / "saved", held_out=True)


def test_training_does_not_fall_back_to_the_test_files(tmp_path):
    with pytest.raises(InputError, match=r"no training files: test\.jsonl"):
        PromptSet(folder_of(tmp_path, "valid.jsonl", "test.jsonl"))


def test_a_folder_that_names_no_split_serves_either_side(tmp_path):
    assert len(PromptSet(folder_of(tmp_path, "a.jsonl", "b.jsonl"), held_out=True)) == len(PromptSet(tmp_path)) == 2


def test_a_json_file_of_splits_keeps_them_apart(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": ["trained"], "test": ["held out"]}))
    assert PromptSet(tmp_path / "a.json")[0].prompt == "trained"
    assert PromptSet(tmp_path / "a.json", held_out=True)[0].prompt == "held out"


def test_a_repeated_column_is_refused_in_every_table(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], names=["prompt"] * 2), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", pandas.DataFrame([["a", "b"]], columns=["prompt"] * 2)):
        with pytest.raises(InputError, match="two columns are named 'prompt'"):
            PromptSet(source)


def test_a_hub_that_is_down_is_not_the_users_fault(monkeypatch):
    def unreachable(*names, split):
        raise ConnectionError("Couldn't reach the hub")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    with pytest.raises(errors.ResourceError, match="cannot be fetched from the hub"):
        PromptSet("someone/sums")
