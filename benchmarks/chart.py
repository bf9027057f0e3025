"""Draws the tables of docs/performance.md as docs/performance.svg. Usage: python benchmarks/chart.py"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


def rows() -> list[tuple[str, float, float]]:
    """The label, ratio and goal of each row under "Beside its peers" that has a goal."""
    section = (DOCS / "performance.md").read_text().split("## Beside its peers")[1].split("\n## ")[0]
    found, work = [], ""
    for line in section.splitlines():
        cells = [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        if len(cells) == 6:
            work = cells[0] or work
            if cells[4].replace(".", "").isdigit() and cells[5][:1].isdigit():
                found.append((f"{work}, against {cells[2]}", float(cells[4]), float(cells[5].split(",")[0])))
    return found


def main() -> None:
    labels, ratios, goals = zip(*rows()[::-1], strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "eagre", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.9 + 0.27 * len(labels)), layout="constrained")
    colours = ["#2a7ab9" if ratio < 1 else "#d9822b" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    axes.scatter(goals, labels, marker="|", color="black", s=130, label="goal", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="eagre's time as a multiple of the peer's; left of 1, eagre is faster")
    ticks = [0.03, 0.1, 0.3, 1, 3]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
