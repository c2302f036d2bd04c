"""Open MPI 5, whose mpirun forwards what is written to its stdin, but not the end of it."""

import os
import signal

import psutil

from tests.launcher.harness import rank_pid, serving, wait_gone


def test_it_has_the_same_bits_and_no_rank_outlives_a_killed_supervisor(tmp_path, tiny_model, client, open_mpi_5):
    with serving(tmp_path, tiny_model, "-n", 2, "--stall-timeout", 600, env=os.environ | open_mpi_5) as server:
        family = server.wait_ready().family()
        assert server.client.info()["mpi"].startswith("Open MPI v5")
        assert server.client.score("Once upon a time").logprobs == client.score("Once upon a time").logprobs

        # mpirun would give up by itself once a dozen of rank 0's pulses had met a closed pipe, so rank 0 sends none.
        os.kill(rank_pid(server.client, 0), signal.SIGSTOP)
        [mpirun] = psutil.Process(server.process.pid).children()
        server.process.kill()
        try:
            wait_gone(family)
        except AssertionError:
            mpirun.terminate()
            raise
