"""Draws docs/speed.svg from the table of Zen 3 in docs/benchmarks.md. Needs `pip install matplotlib`.

python -m benchmarks.chart
"""

import re

import matplotlib.pyplot as plt

from tests.support import ROOT

ROW = re.compile(r"^\| ([^|]+) \| (360M|1\.7B) \| (\w+) \| [\d.]+ \| [\d.]+ \| ([\d.]+) ", re.MULTILINE)
COLOURS = {"bfloat16": "#0a3069", "int8": "#1f6feb", "int4": "#80ccff"}
WIDTH = 0.28

if __name__ == "__main__":
    cells = {}
    for work, model, weights, ratio in ROW.findall((ROOT / "docs/benchmarks.md").read_text()):
        cells.setdefault(f"{work}\n{model}", {})[weights] = float(ratio)

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tprank", "font.size": 10}
    figure, axes = plt.subplots(figsize=(11, 3.4), layout="constrained")
    for offset, (weights, colour) in enumerate(COLOURS.items(), -1):
        places = [place + offset * WIDTH for place in range(len(cells))]
        bars = axes.bar(places, [cell[weights] for cell in cells.values()], WIDTH, color=colour, label=weights)
        axes.bar_label(bars, fmt="%.2f", fontsize=9)
    axes.axhline(1, color="#57606a", linestyle="--", zorder=0, label="the faster of llama.cpp and ik_llama.cpp")
    axes.set(xticks=range(len(cells)), xticklabels=cells, ylabel="tprank's speed over the peer's")
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})
