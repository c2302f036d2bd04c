"""Which of the user's environment variables reach ranks on other hosts, and by which way.

A launcher sends its environment across the network in the clear. So one that leaves this host gets only the variables
named here or by `--forward-env`. Those of them that hold secrets go to the ranks later, encrypted.
"""

import os
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

import psutil

from tprank.launcher.environment import launcher_environment
from tprank.settings import Settings
from tprank.terminal import say

_FOR_RANKS = (
    *("TPRANK_*", "PYTHON*", "LD_LIBRARY_PATH", "MPI4PY_*", "UCX_*", "FI_*", "OMP_*", "MKL_*"),
    *("CUDA_*", "TRITON_*", "NCCL_*", "GLOO_*", "TORCH_*", "PYTORCH_*"),
    *("HF_*", "HUGGINGFACE_*", "HUGGING_FACE_*", "TRANSFORMERS_*", "XDG_CACHE_HOME", "SSL_CERT_*"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)

_FOR_LAUNCHERS = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "LANG", "LC_*", "TZ", "LD_PRELOAD"),
    *("SSH_*", "KRB5*", "XDG_RUNTIME_DIR"),
    *("HYDRA_*", "MPIEXEC_*", "MPICH_*", "MPIR_*", "I_MPI_*", "MV2_*", "MVP_*", "CRAY_*", "PALS_*"),
    *("OMPI_*", "OPAL_*", "PRTE_*", "PMI_*", "PMIX_*", "HWLOC_*", "PSM2_*", "PSM3_*", "UCC_*", "HCOLL_*"),
    *("SLURM*", "_SLURM_*", "SRUN_*", "SPANK_*", "PBS_*", "LSB_*", "LSF_*", "SGE_*", "PE_HOSTFILE", "JOB_ID"),
)
"""What mpirun, srun, ssh and the MPI libraries read. MPICH and Slurm pass these on to the ranks as well."""

# SLURM_EXPORT_ENV repeats the values in `sbatch --export=NAME=VALUE`. UCX_IB_PKEY and its kin are no secrets.
_SECRET_NAME = re.compile(
    r"(^|_|API)(KEY|PASS|PAT)S?($|_)|_(AUTH|PWD)$|"
    r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|JWT|CONNECTION_STRING|EXPORT_ENV"
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@|^[^/\s:]+:[^/\s]*@")  # a proxy's may lack the scheme


@dataclass(frozen=True)
class Forwarding:
    """How a deployment's variables get to its ranks."""

    is_sealed: bool  # whether secrets, the deployment's keys among them, must travel encrypted
    environment: dict[str, str] = field(repr=False)  # the launcher's
    names: list[str]  # those of its variables that every rank needs; Open MPI forwards no others
    secrets: dict[str, str] = field(repr=False)  # for the ranks, but kept from the launcher

    @classmethod
    def to(cls, hosts: Iterable[str], settings: Settings) -> Self:
        for name in settings.forward_env:
            if name not in os.environ:
                say(f"tprank: --forward-env names {name}, which is not set")
        whole = launcher_environment()
        for_ranks = _matching(whole, (*_FOR_RANKS, *settings.forward_env))
        if settings.trusted_network or set(hosts) <= _own_names():
            return cls(False, whole, list(for_ranks), {})
        named = _matching(whole, _FOR_LAUNCHERS) | for_ranks
        public = {name: value for name, value in named.items() if not _is_secret(name, value)}
        secrets = {name: value for name, value in for_ranks.items() if name not in public}
        return cls(True, public, [name for name in for_ranks if name in public], secrets)


def _matching(variables: dict[str, str], patterns: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if any(fnmatchcase(name, each) for each in patterns)}


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper()) or _URL_WITH_LOGIN.search(value))


def _own_names() -> set[str]:
    """What a hostfile or Slurm may call this host. Any other name is taken for another host's, which is safe."""
    name = socket.gethostname()
    addresses = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return {"localhost", name, name.partition(".")[0], os.environ.get("SLURMD_NODENAME", name), *addresses}
