import csv
import json

import datasets
import pytest
from click.testing import CliRunner

from ding_rlhf.cli.data import data
from ding_rlhf.data import DemonstrationSet, PreferenceSet, PromptSet
from ding_rlhf.data.layouts import row_set
from ding_rlhf.data.readers.files import read_text
from ding_rlhf.errors import InputError

RUSSIAN = "prompt,chosen,rejected\nhello,a,b\nЖди,да,нет\n"
STRAY_QUOTES = 'prompt\tcode\n"Hi" he said\t1\n"Quoted"\t2\n'
JOINING_QUOTES = 'prompt\tcode\n"It begins\t1\nand ends"\t2\n'


def prompts(source, **options):
    return [row.prompt for row in PromptSet(source, **options)]


def written(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("kind", [PromptSet, DemonstrationSet, PreferenceSet])
def test_a_russian_csv_is_refused_until_its_encoding_is_given(tmp_path, kind):
    path = written(tmp_path / "a.csv", RUSSIAN, "cp1251")
    with pytest.raises(InputError, match=r"a\.csv, row 3: the bytes are not UTF-8 text\. Set data\.encoding"):
        kind(path)
    assert kind(path, encoding="cp1251")[1].prompt == "Жди"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_given_encoding(tmp_path, encoding):
    assert prompts(written(tmp_path / "a.csv", RUSSIAN, encoding), encoding="cp1251") == ["hello", "Жди"]


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be"])
def test_utf16_without_a_mark_is_not_taken_for_utf8(tmp_path, encoding):
    path = written(tmp_path / "a.txt", "жди\nлишь\n", encoding)  # every byte is below 0x80
    with pytest.raises(InputError, match=r"a\.txt, row 1: it holds NUL characters.*data\.encoding"):
        PromptSet(path)
    assert prompts(path, encoding=encoding) == ["жди", "лишь"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("rows", [3, 50_000])
def test_the_row_of_undecodable_bytes_is_named(tmp_path, end, rows):
    path = written(tmp_path / "a.txt", ("x" * 99 + end) * rows + "café" + end, "cp1252")
    with pytest.raises(InputError, match=f"row {rows + 1}: the bytes"):
        PromptSet(path)


def test_a_character_may_span_two_chunks(tmp_path):
    text = "x" + "語" * 2_200_000
    assert prompts(written(tmp_path / "a.txt", text, "gbk"), encoding="gbk") == [text]


def test_files_may_differ_in_encoding(tmp_path):
    files = [written(tmp_path / "ru.txt", "мир", "cp1251"), written(tmp_path / "fr[1].txt", "café", "cp1252")]
    files.append(written(tmp_path / "zh.txt", "語"))
    assert prompts(files, encoding={"ru.*": "cp1251", str(files[1]): "latin1"}) == ["мир", "café", "語"]


@pytest.mark.parametrize(
    ("name", "message"), [("cp1521", "not known. Did you mean 'cp125"), ("hz-gb-2312", "not known"), ("ascii", "UTF-8")]
)
def test_an_encoding_that_cannot_be_applied_is_refused(name, message):
    with pytest.raises(InputError, match=f"data.encoding is '{name}'.*{message}"):
        PromptSet([{"prompt": "q"}], encoding=name)


def test_a_config_or_template_must_be_unicode(tmp_path):
    assert read_text(written(tmp_path / "a.yaml", "a\r\ncafé", "utf-16")) == "a\ncafé"
    with pytest.raises(InputError, match=r"row 2: the bytes are not UTF-8 text\. Save the file as UTF-8\.$"):
        read_text(written(tmp_path / "a.yaml", "a\ncafé", "cp1252"))


def test_a_tsv_with_stray_quotes_is_refused_until_quoting_is_off(tmp_path):
    path = written(tmp_path / "a.tsv", STRAY_QUOTES)
    with pytest.raises(InputError, match=r"row 2: a quote .* set data\.quoting to false"):
        PromptSet(path)
    assert prompts(path, quoting=False) == ['"Hi" he said', '"Quoted"']


def test_quotes_do_not_silently_join_the_rows_of_a_tsv(tmp_path):
    path = written(tmp_path / "a.tsv", JOINING_QUOTES)
    with pytest.raises(InputError, match=r"row 2: quotes join 2 lines into one row.*data\.quoting"):
        PromptSet(path)
    assert prompts(path, quoting=False) == ['"It begins', 'and ends"']
    assert prompts(path, quoting=True) == ["It begins\t1\nand ends"]


def test_a_quoted_cell_of_a_tsv_may_have_several_lines(tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["prompt", "code"], ['a\n"b"\nc', "1"]])
    assert prompts(tmp_path / "a.tsv") == ['a\n"b"\nc']


def test_a_setting_that_fits_no_file_is_refused(tmp_path):
    rows, lines = [{"prompt": "q"}], written(tmp_path / "a.txt", "q")
    row_set.check_text_options_apply(PromptSet(source, encoding="cp1251") for source in (rows, lines))
    for source, options, message in [
        (rows, {"encoding": "cp1251"}, "data.encoding would do nothing: the data has no text file"),
        (lines, {"encoding": {"b.txt": "cp1251"}}, "no text file that fits 'b.txt'"),
        (lines, {"quoting": False}, "data.quoting would do nothing"),
    ]:
        with pytest.raises(InputError, match=message):
            row_set.check_text_options_apply([PromptSet(source, **options)])


def test_the_data_command_takes_both_settings(tmp_path):
    path = written(tmp_path / "a.tsv", 'prompt\tcode\n"Да" сказал он\t1\n', "cp1251")
    result = CliRunner().invoke(data, [str(path), "--encoding", "cp1251", "--no-quoting"], catch_exceptions=False)
    assert result.output.endswith('| "Да" сказал он\n')


def test_a_stored_run_gets_the_settings_that_read_its_files_as_before(tmp_path):
    from ding_rlhf.run.migration import legacy_data_settings

    folder = tmp_path / "data"
    written(folder / "1.txt", "naïve")
    written(folder / "2.txt", "café", "cp1252")
    written(folder / "3.txt", "one\n", "utf-16le")
    written(folder / "4.txt", "two\n", "utf-16be")
    written(folder / "5.txt", "three\n", "utf-16")
    written(folder / "6.tsv", STRAY_QUOTES.replace("Hi", "Olé"), "cp1252")
    written(folder / "7.tsv", JOINING_QUOTES)
    assert prompts(folder, **legacy_data_settings({"train": str(folder), "eval": None})) == [
        *("naïve", "café", "one", "two", "three"),
        *('"Olé" he said', '"Quoted"', "It begins\t1\nand ends"),
    ]
    (tmp_path / "damaged.txt").write_bytes("é".encode() + b"\xe9")
    assert (
        legacy_data_settings({"train": [str(folder / "1.txt"), str(tmp_path / "damaged.txt")], "ptx": "gone.txt"}) == {}
    )


def test_a_stored_run_keeps_the_split_that_it_fell_back_to(tmp_path):
    from ding_rlhf.run.migration import legacy_data_settings

    file = written(tmp_path / "files" / "train.jsonl", json.dumps({"prompt": "q"}))
    datasets.DatasetDict(train=datasets.Dataset.from_list([{"prompt": "r"}])).save_to_disk(tmp_path / "saved")
    changes = legacy_data_settings({"train": str(file.parent), "eval": [str(file.parent), str(tmp_path / "saved")]})
    assert changes == {"eval": [str(file), str(tmp_path / "saved" / "train")]}
    assert prompts(changes["eval"], held_out=True) == ["q", "r"]
