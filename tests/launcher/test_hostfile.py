"""Hostfiles, as people save them."""

import pytest

from tests.support import ROOT
from tprank.errors import StartupError
from tprank.launcher import hostfile

CLEAN = "node1:4\nnode-2.example.org:2\n"
SLOTS = {"node1": 4, "node-2.example.org": 2}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "hosts").write_bytes(text.encode(encoding))
        return hostfile.read(tmp_path / "hosts")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n# the rack\n  node1 : 4  # fat\n\n\tnode-2.example.org:2 \n\n",
        "node1 slots=4\nnode-2.example.org\tSLOTS = 2 max_slots=8\n",
        "node1 max-slots=4\nnode-2.example.org cpu=2\nspare slots=0\n",
        "node1\nnode1\nnode-2.example.org\nnode1:2\nnode-2.example.org\n",
        "node1:4,node-2.example.org:2\n",
        "node1 slots=4; node-2.example.org slots=2;\n",
        "node1;4\n;\nnode-2.example.org;2\n",
        "node1;slots=4\nnode-2.example.org\t2\n",
        '"Host","Slots"\n"node1","4"\n"node-2.example.org","2"\n',
        "Rack 7;\nHostname;Slots\nnode1;4\nnode-2.example.org;2\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_spelling_gives_the_same_hosts_in_order(read, text, encoding):
    assert list(read(text, encoding).items()) == list(SLOTS.items())


def test_a_mistyped_first_host_is_not_dropped_as_a_title(read):
    with pytest.raises(StartupError, match=r"line 1: can't use 'four'.*a comment that starts with #"):
        read("node0 four\n" + CLEAN)


@pytest.mark.parametrize(("comment", "encoding"), [("Büro", "cp1252"), ("こんにちは!", "shift_jis"), ("é", "utf-32")])
def test_a_comment_in_any_encoding_harms_no_host(read, comment, encoding):
    assert read(f"# {comment}\n{CLEAN}", encoding) == read(f"#{comment}\n{CLEAN}", encoding) == SLOTS


def test_addresses_and_users_are_hosts(read):
    assert read("10.0.0.1,10.0.0.2,3\nme@node:2\n") == {"10.0.0.1": 1, "10.0.0.2": 3, "me@node": 2}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("node:four", "whole number, not 'four'"),
        ("node:-1", "whole number, not '-1'"),
        ("node slots=", "whole number, not ''"),
        ("node:2 slots=3", "can't use 'slots=3'"),
        ("node gpus=2", "can't use 'gpus=2'"),
        ("node four", "can't use 'four'"),
        ("node[1-4]", "should be HOST"),
        ("-oProxyCommand=x", "should be HOST"),
        ("$(reboot)", "should be HOST"),
    ],
)
def test_a_bad_line_is_named(read, line, fault):
    with pytest.raises(StartupError, match=r"hosts, line 3: ") as error:
        read(CLEAN + line)
    assert fault in str(error.value)


def test_an_empty_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(StartupError, match="lists no host"):
        read("# none yet\n")
    with pytest.raises(StartupError, match="No such file"):
        hostfile.read(tmp_path / "absent")


def test_the_examples_mean_what_they_say():
    two = {"node1": 2, "node2": 2}
    examples = {path.name: hostfile.read(path) for path in (ROOT / "hostfiles").iterdir()}
    assert examples.pop("gpus") == {"node1": 4, "node2": 4}
    assert examples == {"mpich": two, "openmpi": two, "replicas": two | {"node3": 2}}
