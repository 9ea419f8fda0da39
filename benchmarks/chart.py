"""Draws one workload's times, a panel for each job."""

from typing import NamedTuple


class Result(NamedTuple):
    workload: str
    job: str
    library: str
    seconds: float


def draw(results: list[Result], file: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    jobs = list(dict.fromkeys(each.job for each in results))
    rows = -(-len(jobs) // 3)
    figure = Figure(figsize=(10, 2.1 * rows + 0.3), layout="constrained")
    figure.suptitle(f"{results[0].workload}: median seconds, shorter is better")
    for number, job in enumerate(jobs, 1):
        bars = sorted((each for each in results if each.job == job), key=lambda each: -each.seconds)
        axes = figure.add_subplot(rows, 3, number, title=job, xticks=[], frame_on=False)
        colours = ["#1f6feb" if each.library.startswith("ours") else "#afb8c1" for each in bars]
        drawn = axes.barh([b.library for b in bars], [b.seconds for b in bars], color=colours)
        axes.bar_label(drawn, fmt=" %.2f")
        axes.margins(x=0.2)
        axes.tick_params(length=0)
    figure.savefig(file, metadata={"Date": None, "Creator": None})
