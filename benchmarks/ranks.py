"""What a second rank gains, and what a rank costs in memory and when idle.

python -m benchmarks.ranks
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

import tprank
from benchmarks.report import MODEL, Report, alternate
from tprank.client import measure
from tprank.weights.hub import fetch

RANK_IMPORTS = "import mpi4py.MPI, tprank.rank.lifecycle, tprank.worker.loader"
FIRST_START_IMPORTS = f"{RANK_IMPORTS}, tprank.rank.leader; from transformers import AutoTokenizer, LlamaConfig"
"""Rank 0's, when it resolves a model."""


def peak_private_bytes(pid):
    """The peak resident size, less the files and shared memory that are mapped now."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    peak, files, shared = (1024 * int(status[name].split()[0]) for name in ("VmHWM", "RssFile", "RssShmem"))
    return peak - files - shared


def imports_bytes(imports):
    command = [sys.executable, "-c", f"{imports}; import sys; print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        bare.stdout.readline()
        return peak_private_bytes(bare.pid)


def imports_by_rank(ranks):
    return [imports_bytes(FIRST_START_IMPORTS), *[imports_bytes(RANK_IMPORTS)] * (ranks - 1)]


def footprint(report):
    imports = imports_by_rank(2)
    checkpoint = sum(path.stat().st_size for path in fetch(MODEL).glob("*.safetensors"))
    with tprank.serve(MODEL, ranks=2, weights="bfloat16", kv_cache_tokens=512, quiet=True) as server:
        client = server.client()
        ranks = client.info()["ranks"]
        client.generate(list(range(448)), max_tokens=64, ignore_eos=True)  # touches every buffer and the whole cache
        own = max(
            peak_private_bytes(rank["pid"]) - 512 * rank["kv_bytes_per_token"] - bare
            for rank, bare in zip(ranks, imports, strict=True)
        )
        report.add(
            "a rank's peak private memory over the checkpoint",
            own / checkpoint,
            "<=",
            0.65,
            f"{own / 1e6:.0f} and {checkpoint / 1e6:.0f} MB",
        )

        def seconds(rank):
            process = psutil.Process(rank["pid"])
            return sum(sum(member.cpu_times()[:2]) for member in (process, process.parent()))

        time.sleep(2)
        before = list(map(seconds, ranks))
        time.sleep(20)
        shares = [100 * (seconds(rank) - start) / 20 for rank, start in zip(ranks, before, strict=True)]
        report.add("an idle rank, % of a core", max(shares), "<", 1, " and ".join(f"{share:.2f}" for share in shares))


def scaling(report):
    serve = partial(tprank.serve, MODEL, weights="bfloat16", no_prefix_cache=True, no_speculation=True, quiet=True)
    with serve(ranks=2, threads=1) as two, serve(ranks=1, threads=1) as one, serve(ranks=1, threads=2) as threaded:
        clients = {"2 ranks": two.client(), "1 rank": one.client(), "2 threads": threaded.client()}
        prompt = measure.random_prompt(two.client().info()["vocab_size"], 256)
        works = {
            "decode": (lambda client: measure.decode_speed(client, prompt[:1], 64), 1.35),
            "prefill": (lambda client: measure.prefill_speed(client, prompt), 1.7),
        }
        for name, (work, target) in works.items():
            runs = {label: partial(work, client) for label, client in clients.items()}
            alternate(runs, rounds=1)
            got = alternate(runs)
            report.add_ratio(f"{name}, 2 ranks over 1", got["2 ranks"], got["1 rank"], ">=", target)
            report.add_ratio(f"{name}, 1 rank of 2 threads over 2 ranks", got["2 threads"], got["2 ranks"], ">=", 0.9)


if __name__ == "__main__":
    report = Report()
    footprint(report)
    scaling(report)
    report.exit()
