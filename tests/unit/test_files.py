import os
import stat
from pathlib import Path

import pytest

from radioscape._core.filesystem import replace_atomically


def test_failed_write_preserves_original_and_removes_temporary_file(tmp_path):
    (path := tmp_path / "site.map").write_text("old")

    def write_and_interrupt():
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {"site.map": "old"}


@pytest.mark.parametrize(("original_mode", "temporary_mode"), [(0o600, 0o644), (0o644, 0o600)])
def test_replacement_mode_is_intersection_of_original_and_temporary(tmp_path, original_mode, temporary_mode):
    (path := tmp_path / "site.map").touch()
    path.chmod(original_mode)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        temporary_path.chmod(temporary_mode)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_file_is_replaced_when_chmod_is_unsupported(tmp_path, monkeypatch):
    def reject_chmod(*_):
        raise PermissionError

    (path := tmp_path / "site.map").touch()
    monkeypatch.setattr(Path, "chmod", reject_chmod)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o666, 0o755, 0o400])
def test_replacement_has_original_mode_from_first_byte(tmp_path, mode):
    (path := tmp_path / "site.map").touch()
    path.chmod(mode)
    with replace_atomically(path) as temporary_path, temporary_path.open("w") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode | 0o600
        file.write("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_group_permissions_are_not_transferred_to_another_group(tmp_path, monkeypatch):
    group_ids = {1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not group_ids:
        pytest.skip("the user belongs to one group only")
    (path := tmp_path / "site.map").touch()
    os.chown(path, -1, group_id := min(group_ids))
    path.chmod(0o660)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("same group")
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (group_id, 0o660)

    def reject_chown(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", reject_chown)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("another group")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    with replace_atomically(tmp_path / "new") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "reference").stat().st_mode
