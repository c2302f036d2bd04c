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
