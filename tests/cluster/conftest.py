import os

import pytest

from tests.cluster.beds import INTERFACE, PATH, require, slurm_cluster, two_hosts
from tests.cluster.link import tapped
from tests.launcher.harness import undisturbed


@pytest.fixture
def hosts():
    require("ip", "unshare", "mount")
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def tap(hosts):
    with tapped(hosts, INTERFACE) as tap:
        yield tap


@pytest.fixture(scope="session")
def _cluster():
    require("slurmctld", "slurmd", "sbatch", "munged")
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster):
    yield _cluster
    _cluster.clear()


@pytest.fixture
def open_mpi(tmp_path):
    """The variables of a user who has loaded a site's Open MPI beside the MPICH wheel."""
    require("mpirun.openmpi", root=False)
    folder = tmp_path / "open-mpi"
    folder.mkdir()
    # Started by its full path, it would prefer /usr/bin's srun to the cluster's own.
    (folder / "mpirun").write_text('#!/bin/sh\nexec mpirun.openmpi "$@"\n')
    (folder / "mpirun").chmod(0o700)
    return {"MPI4PY_LIBMPI": "libmpi.so.40", "PATH": f"{folder}{os.pathsep}{PATH}"}


@pytest.fixture
def open_mpi_5():
    """The variables that choose the Open MPI 5 under the prefix TPRANK_TEST_OPEN_MPI_5, which .ci/run fills."""
    prefix = os.environ.get("TPRANK_TEST_OPEN_MPI_5", "$TPRANK_TEST_OPEN_MPI_5")
    require(f"{prefix}/bin/mpirun", root=False)
    return {"MPI4PY_LIBMPI": f"{prefix}/lib/libmpi.so.40", "TPRANK_MPIRUN": f"{prefix}/bin/mpirun"}


@pytest.fixture(scope="session")
def one_host(tiny_server):
    """What the streams give on one host."""
    with tiny_server.client() as client:
        return undisturbed(client)
