"""Writes the comparison with the peers into docs/, as a table and a chart. Needs `pip install matplotlib`."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- Written by benchmarks.peers. -->\n", "<!-- End of the table. -->\n"
HEADER = ["model", "work", "weights", "tprank", "peer", "the fastest peer", "ratio"]
COLOURS = {"bfloat16": "#0a3069", "int8": "#1f6feb", "int4": "#80ccff"}
WIDTH = 0.28


def publish(rows, order):
    """These rows replace those of the same model, work and weights, all of which are sorted by `order`."""
    page = DOCS / "benchmarks.md"
    before, rest = page.read_text().split(START)
    old, after = rest.split(END)
    rows = [*(line.strip("| ").split(" | ") for line in old.splitlines()[2:]), *rows]
    rows = [row for _, row in sorted({tuple(map(order.index, row[:3])): row for row in rows}.items())]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [HEADER, ["---"] * len(HEADER), *rows])
    page.write_text(before + START + table + END + after)
    draw(rows)


def draw(rows):
    import matplotlib.pyplot as plt

    cells = {}
    for model, work, weights, *_, ratio in rows:
        cells.setdefault(f"{work}\n{model}", {})[weights] = float(ratio)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tprank", "font.size": 10}
    figure, axes = plt.subplots(figsize=(11, 3.4), layout="constrained")
    for offset, (weights, colour) in enumerate(COLOURS.items(), -1):
        own = {place + offset * WIDTH: cell[weights] for place, cell in enumerate(cells.values()) if weights in cell}
        bars = axes.bar(list(own), list(own.values()), WIDTH, color=colour, label=weights)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="#57606a", linestyle="--", zorder=0, label="the fastest peer")
    axes.set(xticks=range(len(cells)), xticklabels=cells, ylabel="tprank's speed over the peer's")
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
