import pytest

from ding_rlhf.atomic_files import atomic_folder, recover_folder


def write(folder, text):
    with atomic_folder(folder) as draft:
        (draft / "file").write_text(text)


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(tmp_path):
    write(tmp_path / "best", "old")
    with pytest.raises(TypeError):
        write(tmp_path / "best", None)
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert (tmp_path / "best" / "file").read_text() == "old"


def test_a_kill_between_the_two_renames_is_undone(tmp_path):
    write(tmp_path / "best", "old")
    (tmp_path / "best").rename(tmp_path / ".best.replaced")
    (tmp_path / ".best.partial").mkdir()
    recover_folder(tmp_path / "best")
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert (tmp_path / "best" / "file").read_text() == "old"
