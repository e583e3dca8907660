"""Draw the README's chart from the tables in docs/benchmarks.md: python -m scripts.chart"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#1f6fb2", "#b4b9bf"


def table_under(heading: str) -> list[list[str]]:
    section = (DOCS / "benchmarks.md").read_text().partition(f"## {heading}\n")[2]
    lines = section[section.index("\n|") :].strip().partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def main() -> None:
    step, ranks = table_under("The whole step")[:3], table_under("Several ranks")
    panels = {
        "One bf16 step by moments, ms": [(row[2], row[3], row[4]) for row in step],
        "Two ranks, whole fp32 training step, ms": [
            (name, ranks[0][1], ranks[row][1]) for row, name in enumerate(("DDP", "ZeRO-1", "FSDP2"), 1)
        ],
        "Bytes per parameter by moments": [(row[2], *row[8].split(",")) for row in step],
    }
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for column, label, color in ((1, "nemo-optim", OURS), (2, "torch", THEIRS)):
            places = [index + 0.38 * (column - 1.5) for index in range(len(rows))]
            bars = axes.bar(places, [float(row[column]) for row in rows], 0.36, color=color, label=label)
            axes.bar_label(bars, padding=2)
        axes.set(title=title, xticks=range(len(rows)), xticklabels=[row[0] for row in rows], yticks=[])
        axes.margins(y=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    note = (
        "GPT-2 small on two CPU cores. torch's single step is compiled, with fp32 moments. Lower is better."
    )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, title=note, frameon=False
    )
    figure.savefig(DOCS / "benchmarks.png", dpi=90)


if __name__ == "__main__":
    main()
