"""Published configs at their real widths and formats, with random weights and few layers and experts, on 3 ranks.

Each must decode with one rank's bits, and no rank may take much more memory than its share while it loads.

python -m benchmarks.published CONFIG_FILE ...
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tprank
from benchmarks.ranks import imports_by_rank, peak_private_bytes
from benchmarks.report import Report
from benchmarks.shapes import random_model
from tests.pictures import noise
from tests.support import TPRANK


def cut(fields):
    """Two layers: the first, and one of another kind or with a MoE. 16 experts; and of a tower, two layers."""
    if "text_config" in fields:
        tower = fields["vision_config"]
        if "depth" in tower:  # the image's placeholder must be a special token of the stand-in tokenizer
            tapped = [0][: len(tower["deepstack_visual_indexes"])]
            fields = fields | {
                "vision_config": tower | {"depth": 2, "deepstack_visual_indexes": tapped},
                "image_token_id": 3,
            }
        return fields | {"text_config": cut(fields["text_config"])}
    most = {"num_hidden_layers": 2, "first_k_dense_replace": 1} | dict.fromkeys(
        ("n_routed_experts", "num_local_experts", "num_experts"), 16
    )
    kinds = {
        name: [fields[name][0], fields[name][-1]] for name in ("layer_types", "mlp_layer_types") if fields.get(name)
    }
    fields = fields | kinds | {name: min(fields[name], limit) for name, limit in most.items() if name in fields}
    return fields | (
        {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3} if "hybrid_override_pattern" in fields else {}
    )


def decoded(folder, ranks):
    """The answer, and the ranks with their peak memory."""
    with tprank.serve(folder, ranks=ranks, kv_cache_tokens=256, max_batch_tokens=32, quiet=True) as server:
        client = server.client()
        info, prompt = client.info(), list(range(100, 140))
        prompt, images = ([3, *prompt], [noise(0, (128, 96))]) if info["images"] else (prompt, None)
        answer = client.generate(prompt, images=images, max_tokens=8, ignore_eos=True, temperature=0, logprobs=0)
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
    beyond = max(peak - bare - own for peak, bare, own in zip(peaks, imports, held, strict=True)) / 1e6
    report.add(
        f"{name}: a rank's peak MB beyond imports and weights",
        beyond,
        "<=",
        200,
        f"{max(held) / 1e6:.0f} MB of weights",
    )


if __name__ == "__main__":
    report, imports = Report(), imports_by_rank(3)
    for argument in sys.argv[1:]:
        run(report, Path(argument), imports)
    report.exit()
