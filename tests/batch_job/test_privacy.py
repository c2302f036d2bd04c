"""No file of a job can be read by somebody who can't read its inputs."""

import os
from pathlib import Path

import pytest

from tests.batch_job.files import lines, write_parquet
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
