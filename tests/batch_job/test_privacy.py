"""No file of a job can be read by somebody who can't read its inputs."""

import os
import struct
from pathlib import Path

import pytest

from tests.batch_job.files import lines, write_parquet, write_rows
from tprank.batch_job.files import Privacy, replacement

WRITTEN = ("out", "out.tprank", "table.csv")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*names):
    return {Path(name).stat().st_mode & 0o777 for name in names}


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("in", 0o755, 0o644),
        ("in", 0o700, 0o600),
        ("in/a.parquet", 0o444, 0o644),
        ("in/a.parquet", 0o640, 0o640),
        ("in/a.parquet", 0o400, 0o600),
        ("template.txt", 0o600, 0o600),
    ],
)
def test_new_files_are_as_private_as_the_most_private_input(mocked, name, mode, expected):
    write_parquet("in/a.parquet", {"body": ["one"]})
    Path("template.txt").write_text("{body}")
    Path(name).chmod(mode)
    assert mocked("in", "out", "--template-file", "template.txt", "--table", "table.csv").status == 0
    assert modes(*WRITTEN) == {expected}


@pytest.mark.parametrize(("mode", "expected"), [(0o700, 0o600), (0o750, 0o640), (0o711, 0o644)])
def test_a_private_folder_makes_its_input_private_wherever_the_files_leave_it(mocked, mode, expected):
    Path("own/data").mkdir(parents=True)
    Path("own/data/in.txt").write_text("one\n")
    Path("in.txt").symlink_to("own/data/in.txt")
    Path("own").chmod(mode)
    assert mocked("in.txt", "out", "--table", "own/table.csv").status == 0
    assert (modes("out", "out.tprank"), modes("own/table.csv")) == ({expected}, {0o644})


def test_a_resume_narrows_the_files_that_it_writes(mocked):
    Path("in.txt").write_text("one\ntwo\n")
    mocked("in.txt", "out", "--table", "table.csv")
    Path("out").write_bytes(lines("out")[0])
    Path("in.txt").chmod(0o600)
    assert mocked("in.txt", "out", "--table", "table.csv").status == 0
    assert modes(*WRITTEN) == {0o600}


def set_acl(path, user, group, others, kind="access"):
    """Gives one other user, the owning group and others these permissions, as setfacl does."""
    entries = [(0x01, 7, -1), (0x02, user, 54321), (0x04, group, -1), (0x10, user | group, -1), (0x20, others, -1)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, f"system.posix_acl_{kind}", value)


@pytest.mark.parametrize(
    ("acl", "expected"), [((5, 0, 0), 0o600), ((0, 5, 5), 0o600), ((5, 5, 0), 0o640), ((7, 5, 5), 0o644)]
)
@pytest.mark.parametrize("name", ["own/in.txt", "own"])
def test_an_acl_counts_and_not_the_mode_that_it_shows_as(mocked, name, acl, expected):
    Path("own").mkdir()
    Path("own/in.txt").write_text("one\n")
    set_acl(name, *acl)
    assert mocked("own/in.txt", "out", "--table", "table.csv").status == 0
    assert modes(*WRITTEN) == {expected}


def test_an_acl_that_the_files_inherit_admits_nobody_new(mocked):
    Path("in.txt").write_text("one\n")
    Path("in.txt").chmod(0o640)
    set_acl(".", 4, 4, 0, "default")
    assert mocked("in.txt", "out", "--table", "table.csv").status == 0
    assert modes(*WRITTEN) == {0o600}


@pytest.mark.parametrize(("name", "mode", "expected"), [("scans/a.png", 0o600, 0o600), ("scans", 0o750, 0o640)])
@pytest.mark.parametrize("path", ["scans/a.png", "~/scans/a.png"])
def test_the_rows_image_files_are_inputs(mocked, monkeypatch, name, mode, expected, path):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("scans").mkdir()
    Path("scans/a.png").write_bytes(b"red")
    Path(name).chmod(mode)
    write_rows("in.jsonl", [{"prompt": "one", "images": image} for image in ("missing.png", "a\0", path)])
    assert mocked("in.jsonl", "out", "--table", "table.csv").status == 3
    assert modes(*WRITTEN) == {expected}


def test_a_draft_is_private_from_its_start():
    Path("in.txt").touch(0o600)
    Path("table.csv").touch(0o644)
    with replacement(Path("table.csv"), Privacy([Path("in.txt")])) as file:
        assert modes(*Path().glob(".table.csv*")) == {0o600}
    file.close()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_an_input_of_another_group_gives_this_group_nothing(mocked):
    Path("in.txt").write_text("one\n")
    Path("in.txt").chmod(0o640)
    os.chown("in.txt", -1, os.getegid() + 1)
    assert mocked("in.txt", "out", "--table", "table.csv").status == 0
    assert modes(*WRITTEN) == {0o600}
