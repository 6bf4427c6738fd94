import errno

import pytest

from ding_rlhf.atomic_files import (
    DiskFullError,
    atomic_folder,
    check_format,
    explain_write_errors,
    reading_stored,
    recover_folder,
)
from ding_rlhf.errors import InputError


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


def test_a_failed_write_is_the_users_fault_unless_the_disk_is_full(tmp_path):
    refusal = r"^Cannot write the page: Permission denied\. Move\.$"
    with pytest.raises(InputError, match=refusal), explain_write_errors(tmp_path, "the page", "Move."):
        raise OSError(errno.EACCES, "Permission denied")
    with pytest.raises(InputError, match=r"run folder .* \(os error 13\)"), explain_write_errors(tmp_path):
        raise Exception("I/O error: Permission denied (os error 13)")  # as safetensors raises it
    with pytest.raises(DiskFullError), explain_write_errors(tmp_path, "the page"):
        raise Exception("I/O error: No space left on device (os error 28)")
    with pytest.raises(KeyError), explain_write_errors(tmp_path):
        raise KeyError("a bug")


def test_a_file_of_a_later_release_is_not_called_damaged():
    with pytest.raises(InputError, match=r"^a\.json is damaged \(KeyError: 'v'\)\.$"), reading_stored("a.json"):
        check_format({}["v"], 1, "a.json")
    with pytest.raises(InputError, match=r"^a\.json was written by a later release"), reading_stored("a.json"):
        check_format(2, 1, "a.json")
    check_format(1, 1, "a.json")


def test_the_error_for_a_full_disk_hides_secrets_and_is_still_an_os_error():
    error = DiskFullError("There is no room to write https://me:hunter2@host/file.", errno.ENOSPC)
    assert str(error) == "There is no room to write https://me:<hidden>@host/file."
    assert (isinstance(error, OSError), error.errno, error.exit_code) == (True, errno.ENOSPC, 75)
