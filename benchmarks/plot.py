"""Draws the first table of docs/benchmarks.md as docs/speed.png."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)x \|", re.MULTILINE)


def main():
    table = (DOCS / "benchmarks.md").read_text().split("\n## ")[1]
    rows = ROW.findall(table)[::-1]
    names = [f"{workload}  /  {peer}".replace("`", "") for workload, peer, *_ in rows]
    ratios = [float(row[2]) for row in rows]
    figure = Figure(figsize=(9, 0.26 * len(rows) + 0.8), layout="constrained")
    axes = figure.add_subplot(xlabel="times as fast as the peer, on a 2-core CPU")
    colours = ["C0" if x >= 1 else "C3" for x in ratios]
    bars = axes.barh(names, [x - 1 for x in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{x:.2f}" for x in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0.4, max(ratios) + 0.3)
    axes.margins(y=0.01)
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
