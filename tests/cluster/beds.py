"""Real clusters on one machine: two network hosts that mpirun can reach, and a Slurm of two nodes. Both need root."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.launcher.harness import free_port, kill
from tests.support import background, wait_until

ADDRESSES = ("198.51.100.1", "198.51.100.2")  # set aside for documentation, and routed nowhere
INTERFACE = "mpi0"
NODES = ("alpha", "beta")
GPUS = {"alpha": 4, "beta": 2}  # Slurm takes any device file for a GPU

UNPACKED_SLURM = os.environ.get("TPRANK_TEST_SLURM")
"""A folder that .ci/unpack-slurm.sh has filled. Without one, the tests use the Slurm that is installed."""
PATH = os.pathsep.join([f"{UNPACKED_SLURM}/bin", os.environ["PATH"]]) if UNPACKED_SLURM else os.environ["PATH"]


def require(*programs, root=True):
    """Skip a test that this machine can't run; in continuous integration, fail it."""
    lacks = [program for program in programs if not shutil.which(program, path=PATH)]
    lacks += ["root"] if root and os.geteuid() else []
    if lacks:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {', '.join(lacks)}")


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout.strip()


@dataclass(frozen=True)
class Hosts:
    namespaces: tuple[str, str]
    environment: dict[str, str]  # tells either MPI's mpirun how to reach the hosts
    local: Path  # a folder that is empty and private in each shell, like a disk that the hosts don't share
    cores: tuple[int, ...] = ()  # one for each host, if they are not to share all

    def shell(self, index):
        """What goes before a command to run it on a host, under that host's name."""
        enter = ["ip", "netns", "exec", self.namespaces[index], "unshare", "--uts", "--ipc"]
        enter += ["taskset", "--cpu-list", str(self.cores[index])] if self.cores else []
        prepare = f"hostname {ADDRESSES[index]} && mount -t tmpfs local {shlex.quote(str(self.local))}"
        return [*enter, "sh", "-c", f'{prepare} && exec "$@"', "sh"]

    def set_link(self, state):
        output("ip", "-n", self.namespaces[1], "link", "set", INTERFACE, state)
        if state == "up":  # MPI leaves out an interface that has no carrier yet
            show = [("ip", "-n", namespace, "-brief", "link", "show", INTERFACE) for namespace in self.namespaces]
            wait_until(lambda: all(output(*command).split()[1] == "UP" for command in show))

    def set_rate(self, rate):
        """Limit each direction as a cable would, to such as 1gbit; None for no limit."""
        kind = ["tbf", "rate", rate, "burst", "64kb", "latency", "50ms"] if rate else ["pfifo"]
        for namespace in self.namespaces:
            output("tc", "-n", namespace, "qdisc", "replace", "dev", INTERFACE, "root", *kind)

    def bytes_carried(self):
        """By the cable so far, in both directions."""
        [link] = json.loads(output("ip", "-n", self.namespaces[0], "-json", "-stats", "link", "show", INTERFACE))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    def pids(self):
        return [int(pid) for name in self.namespaces for pid in output("ip", "netns", "pids", name).split()]


@contextlib.contextmanager
def two_hosts(cores=()):
    """Two network namespaces with a cable between them. A client outside reaches them by an ipc path."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        remote_shell = Path(folder, "rsh")
        Path(folder, "local").mkdir()
        hosts = Hosts(
            (f"tprank-{os.getpid()}-1", f"tprank-{os.getpid()}-2"),
            {
                "HYDRA_LAUNCHER": "rsh",
                "HYDRA_LAUNCHER_EXEC": str(remote_shell),
                "HYDRA_IFACE": INTERFACE,
                "UCX_NET_DEVICES": INTERFACE,
                "OMPI_MCA_plm_rsh_agent": str(remote_shell),
                "PRTE_MCA_plm_ssh_agent": str(remote_shell),
                "HF_HUB_OFFLINE": "1",
            },
            Path(folder, "local"),
            cores,
        )
        first, second = hosts.namespaces
        for namespace in hosts.namespaces:
            output("ip", "netns", "add", namespace)
            cleanup.callback(output, "ip", "netns", "delete", namespace)
        cleanup.callback(_evict, hosts)
        output("ip", "-n", first, "link", "add", INTERFACE, "type", "veth", "peer", INTERFACE, "netns", second)
        for namespace, address in zip(hosts.namespaces, ADDRESSES, strict=True):
            script = f"address add {address}/24 dev {INTERFACE}\nlink set lo up\nlink set {INTERFACE} up\n"
            output("ip", "-n", namespace, "-batch", "-", input=script)
        hosts.set_link("up")
        remote_shell.write_text(_remote_shell(hosts))
        remote_shell.chmod(0o700)
        yield hosts


def _remote_shell(hosts):
    """Like ssh, it starts with a bare environment, and fails while the link is down."""
    cases = "".join(
        f"""  {address}) ip -n {namespace} -brief link show {INTERFACE} | grep -qw UP &&
    exec env -i PATH="$PATH" HOME="$HOME" {shlex.join(hosts.shell(index))} sh -c "$*" ;;\n"""
        for index, (address, namespace) in enumerate(zip(ADDRESSES, hosts.namespaces, strict=True))
    )
    return (
        '#!/bin/sh\nuntil [ "${1#-}" = "$1" ]; do shift; done\nhost=$1\nshift\n'
        f'case $host in\n{cases}esac\necho "rsh: no route to $host" >&2\nexit 255\n'
    )


def _evict(hosts):
    for pid in hosts.pids():
        with contextlib.suppress(ProcessLookupError):
            kill(pid)


@dataclass(frozen=True)
class Slurm:
    environment: dict[str, str]
    shell: list[str]  # what goes before a command to run it on the controller's host

    def __call__(self, *command, **options):
        return output(*self.shell, *command, **{"env": self.environment} | options)

    def job(self, number):
        """What Slurm knows of a job, such as its JobState and its ExitCode."""
        fields = (word.partition("=") for word in self("scontrol", "--oneliner", "show", "job", number).split())
        return {name: value for name, _, value in fields}

    def clear(self):
        if jobs := self("squeue", "--noheader", "--format=%i").split():
            subprocess.run([*self.shell, "scancel", *jobs], env=self.environment, timeout=60, check=False)
        wait_until(lambda: not self("squeue", "--noheader"), 60)


@contextlib.contextmanager
def slurm_cluster(hosts=None):
    """Nodes of two CPUs each, on loopback or on `hosts`. As on many clusters, only Slurm can resolve their names."""
    shells = [hosts.shell(index) if hosts else [] for index in range(len(NODES))]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as daemons:
        folder = Path(name)
        (folder / "slurm.conf").write_text(_slurm_conf(folder, ADDRESSES if hosts else None))
        (folder / "gres.conf").write_text(_gres_conf(folder))
        if UNPACKED_SLURM:  # a newer slurmd wants a cgroup from systemd, whatever tracks its processes
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        variables = {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf"), "HF_HUB_OFFLINE": "1"}
        slurm = Slurm(os.environ | variables | (hosts.environment if hosts else {}), shells[0])

        def start(log, *command):
            daemons.enter_context(background(command, folder / f"{log}.log", env=slurm.environment))

        output("mungekey", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "seed", "pid")]
        start("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists)
        start("controller", *shells[0], "slurmctld", "-D")
        for node, shell in zip(NODES, shells, strict=True):
            start(node, *shell, "slurmd", "-D", "-N", node, "-d", shutil.which("slurmstepd", path=PATH))
        try:
            wait_until(lambda: slurm("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * 2, 60)
        except AssertionError as error:
            error.add_note("".join(log.read_text() for log in folder.glob("*.log")))
            raise
        daemons.callback(slurm.clear)
        yield slurm


def _slurm_conf(folder, addresses):
    names = addresses or [socket.gethostname().partition(".")[0]] * len(NODES)
    addresses = addresses or ["127.0.0.1"] * len(NODES)
    settings = {
        "ClusterName": "tests",
        "SlurmUser": "root",
        "SlurmctldHost": f"{names[0]}({addresses[0]})",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits until its credential has expired
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",  # counting memory makes a careless step wait for the others
        "DefMemPerNode": 4000,
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "KillWait": 20,
        "GresTypes": "gpu",
    } | ({"PluginDir": f"{UNPACKED_SLURM}/plugins"} if UNPACKED_SLURM else {})
    lines = [f"{name}={value}" for name, value in settings.items()]
    for node, name, address in zip(NODES, names, addresses, strict=True):
        lines.append(
            f"NodeName={node} NodeHostname={name} NodeAddr={address} Port={free_port()} "
            f"CPUs=2 RealMemory=4000 Gres=gpu:{GPUS[node]}"
        )
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES", ""])


def _gres_conf(folder):
    for index in range(max(GPUS.values())):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    return "".join(f"NodeName={node} Name=gpu File={folder}/gpu[0-{count - 1}]\n" for node, count in GPUS.items())
