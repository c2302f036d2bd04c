"""Published configs at their real widths and formats, with random weights and few layers and experts, on 3 ranks.

Each must decode with one rank's bits, and no rank may take much more memory than its share while it loads.

python -m tests.benchmarks.published CONFIG_FILE ...
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tprank
from tests.benchmarks.ranks import imports_bytes, peak_private_bytes
from tests.benchmarks.report import Report
from tests.benchmarks.shapes import random_model
from tests.support import TPRANK


def cut(fields):
    """Two layers, of which the second at least is a MoE, and 16 experts."""
    if "text_config" in fields:
        return fields | {"text_config": cut(fields["text_config"])}
    most = {"num_hidden_layers": 2, "first_k_dense_replace": 1} | dict.fromkeys(
        ("n_routed_experts", "num_local_experts", "num_experts"), 16
    )
    kinds = {name: fields[name][:2] for name in ("layer_types", "mlp_layer_types") if fields.get(name)}
    return fields | kinds | {name: min(fields[name], limit) for name, limit in most.items() if name in fields}


def decoded(folder, ranks):
    """The answer, and the ranks with their peak memory."""
    with tprank.serve(folder, ranks=ranks, kv_cache_tokens=256, max_batch_tokens=32, quiet=True) as server:
        client = server.client()
        answer = client.generate(list(range(100, 140)), max_tokens=8, ignore_eos=True, temperature=0, logprobs=0)
        info = client.info()
        return answer.logprobs, info, [peak_private_bytes(rank["pid"]) for rank in info["ranks"]]


def run(report, path, imports):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, f"{folder}/config.json")
        plan = subprocess.run([*TPRANK, "plan", folder], capture_output=True, text=True)
        print(*(line for line in (plan.stdout + plan.stderr).splitlines() if " fit" in line), file=sys.stderr)
        random_model(folder, cut(json.loads(path.read_text())))
        (logprobs, info, peaks), (alone, _, _) = decoded(folder, 3), decoded(folder, 1)
    name, held = f"{path.stem} ({info['path']}, {info['weights']})", [rank["weight_bytes"] for rank in info["ranks"]]
    sound = sum(math.isfinite(ours) and ours == theirs for ours, theirs in zip(logprobs, alone, strict=True))
    report.add(f"{name}: tokens with one rank's bits", sound, ">=", 8)
    beyond = max(peak - imports - own for peak, own in zip(peaks, held, strict=True)) / 1e6
    report.add(
        f"{name}: a rank's peak MB beyond imports and weights",
        beyond,
        "<=",
        200,
        f"{max(held) / 1e6:.0f} MB of weights",
    )


if __name__ == "__main__":
    report, imports = Report(), imports_bytes()
    for argument in sys.argv[1:]:
        run(report, Path(argument), imports)
    report.exit()
