"""Draws docs/speed.svg from the table under "Against llama.cpp" in docs/benchmarks.md. Needs `pip install matplotlib`.

python -m tests.benchmarks.chart
"""

import re

import matplotlib.pyplot as plt

from tests.support import ROOT

ROW = re.compile(r"^\| (\w+) \| ([^|]+?) \| ([\d.]+) \| ([\d.]+) \| \**([\d.]+) ×", re.MULTILINE)  # noqa: RUF001

if __name__ == "__main__":
    section = (ROOT / "docs/benchmarks.md").read_text().partition("## Against llama.cpp")[2].partition("\n## ")[0]
    works = {}
    for weights, work, *figures in ROW.findall(section):
        works.setdefault(work, {})[weights] = list(map(float, figures))

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tprank", "font.size": 10}
    figure, panels = plt.subplots(1, len(works), figsize=(11, 3.2), layout="constrained")
    for panel, (work, rows) in zip(panels, works.items(), strict=True):
        ours, theirs, ratios = zip(*rows.values(), strict=True)
        places = range(len(rows))
        bars = panel.bar([place - 0.2 for place in places], ours, 0.4, color="#1f6feb", label="tprank, 2 ranks")
        panel.bar([place + 0.2 for place in places], theirs, 0.4, color="#b0b7c0", label="llama.cpp, 2 threads")
        panel.bar_label(bars, [f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios])
        panel.set(title=work, xticks=places, xticklabels=rows)
        panel.margins(y=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("tokens a second")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})
