"""Messages, transports, downloads and binding on three real ranks."""

import json

import pytest

from tests.parallel.jobs import run_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    stderr = run_job(3, "tests.parallel.job", folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {"stderr": stderr} | {key: [seen[key] for seen in ranks] for key in ranks[0]}


def test_a_group_starts_without_torch_and_names_its_library(job):
    assert job["torch"] == [False] * 3
    assert all("MPI" in library and library.isprintable() for library in job["library"])


def test_exchange_gives_every_rank_every_value(job):
    assert job["exchange"] == [[{"rank": rank, "text": "é" * 1000 * rank} for rank in range(3)]] * 3


def test_broadcasts_of_any_length_arrive_whole(job):
    assert job["broadcasts"][1:] == [[0, 511, 512, 100_000]] * 2


def test_one_host_seals_nothing_and_imports_no_cipher(job):
    assert job["one_host"] == [[False, False]] * 3


def test_just_the_groups_that_span_hosts_are_sealed_and_their_messages_arrive_whole(job):
    ranks = job["two_hosts"]
    assert [rank["sealed"] for rank in ranks] == [[True, False, True], [True, False, False], [True, False, True]]
    assert [rank["exchange"] for rank in ranks] == [[2, 0], [1], [2, 0]]
    assert [rank["broadcasts"] for rank in ranks] == job["broadcasts"]


def test_a_network_is_trusted_by_all_ranks_or_by_none(job):
    assert [rank["sealed"] for rank in job["trusted"]] == [[False] * 3] * 3
    assert job["half_trusted"] == ["trusted_network: must be given to every rank, or to none"] * 3


def test_rank_0_gives_the_jobs_key_for_no_public_key_but_the_posted_one(job):
    assert "the public key that came from rank-2 is not the one in" in job["swapped_key"][0]


def test_idle_ranks_sleep(job):
    assert max(job["polls"]) < 5000  # a rank that spun would poll hundreds of thousands of times


def test_a_small_shared_mount_falls_back_to_mpi_with_one_warning(job):
    assert job["transports"] == [["shared memory", "mpi", "mpi"]] * 3
    assert job["stderr"].count("/dev/shm has 1 MB free") == 1


def test_rank_0_resolves_the_revision_and_one_rank_a_host_fetches_it(job):
    assert job["downloads"] == [
        ["/first/snapshots/c0ffee", ["main", "c0ffee"]],
        ["/second/snapshots/c0ffee", ["c0ffee"]],
        ["/second/snapshots/c0ffee", []],
    ]


def test_a_failed_download_fails_every_rank(job):
    assert job["failed_downloads"] == [["no network", "on second: no network"]] * 3


def test_ranks_divide_the_mask_that_they_share_and_keep_one_of_their_own(job):
    mask = job["placement"][0]["mask"]
    for placement, core in zip(job["placement"], [mask[-1], mask[0], mask[:2][-1]], strict=True):
        assert (placement["cores"], placement["bound"], placement["threads"]) == ([core], [core], 1)
