"""Draws the first table of docs/benchmarks.md as docs/speed.png."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.,]+)x \| \**([\d.,]+)x", re.MULTILINE)


def main():
    table = (DOCS / "benchmarks.md").read_text().split("\n## ")[1]
    rows = ROW.findall(table)[::-1]
    names = [f"{workload}  /  {peer}".replace("`", "") for workload, peer, *_ in rows]
    targets, reached = ([float(row[i].replace(",", "")) for row in rows] for i in (2, 3))
    figure = Figure(figsize=(10, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="times as fast as the peer (a tick is the target)"
    )
    colours = ["C0" if x >= target else "C3" for x, target in zip(reached, targets, strict=True)]
    axes.barh(names, [x - 1 for x in reached], left=1, color=colours)
    axes.scatter(targets, names, marker="|", color="black", zorder=3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
