"""Plots one run, or several together, in five panels.

Every run ends by drawing one, so it avoids matplotlib's slow parts: automatic layout, minor ticks and TeX.
"""

import math
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from nemo_optim.checkpoint.atomic import replacing
from nemo_optim.training.checkpoints.ownership import PLOT_MARK
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.reporting.history import Column, History

_FORMATS = (".png", ".svg", ".pdf")
_POINTS = 500
"""About a panel's width in pixels. A longer series is binned, and drawn as each bin's mean and range."""
_WIDTH, _HEIGHT, _LEGEND_ROW = 12.0, 6.4, 0.22
# Each panel's title, its note, and its left, bottom, width and height in inches.
_PANELS = {
    "loss": ("Loss", "dots: validation   crosses: not finite", (0.7, 3.15, 5.1, 2.9)),
    "grad_norm": ("Gradient norm", "dashed: clip limit", (6.65, 3.15, 5.1, 2.9)),
    "loss_scale": ("Loss scale", "crosses: skipped steps", (0.7, 0.5, 3.1, 1.95)),
    "lr": ("Learning rate", "", (4.68, 0.5, 3.1, 1.95)),
    "tokens_per_second": ("Tokens per second", "", (8.65, 0.5, 3.1, 1.95)),
}
_STYLE: Any = {
    "font.size": 9,
    "text.usetex": False,
    "text.parse_math": False,  # a folder's name may hold dollar signs
    "text.hinting": "no_hinting",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": None,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.6",
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "xtick.bottom": False,
    "ytick.left": False,
    "lines.linewidth": 1.2,
}
_FLAT = 30
"""Past this ratio of sizes, a linear axis would flatten the smaller."""
_GRAY = "0.4"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def check_output(path: Path) -> Path:
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"cannot draw {path}: the name must end in {' or '.join(_FORMATS)}.")
    return path.expanduser()


def draw(runs: list[History], path: Path) -> None:
    """Write the plot atomically, so that a viewer never sees half of it."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with file_errors("cannot write {path}: {reason}.", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, concurrent=True) as draft:
                kind, mark = path.suffix.lower()[1:], {"Creator": PLOT_MARK}
                compose(runs).savefig(draft, format=kind, dpi=100, metadata=mark)


def compose(runs: list[History]) -> Figure:
    columns = max(1, min(6, 130 // (8 + max(len(run.name) for run in runs))))
    height = _HEIGHT + 0.12 + _LEGEND_ROW * math.ceil(len(runs) / columns)
    figure, colors = Figure((_WIDTH, height)), _colors(len(runs))
    last = max((run.step[-1] for run in runs if len(run.step)), default=0)
    panels = {key: _panel(figure, key, last) for key in _PANELS}
    shared = len(runs) == 1 or len({limit for run in runs for _, limit in run.limits}) == 1
    for run, color in zip(runs, colors, strict=True):
        _plot_run(panels, run, color, alone=len(runs) == 1)
        if (run.step > 0).any():
            dashes: Any = {"color": "0.1" if shared else color, "zorder": 3, "label": "limit"}
            panels["grad_norm"].plot(*_limit_line(run), "--", linewidth=1, **dashes)
    peaks = [peak for run in runs if (peak := np.fmax.reduce(run.lr, initial=0)) > 0]
    if peaks and max(peaks) > _FLAT * min(peaks):
        _logarithmic(panels.pop("lr"), 10, min(peaks) / _FLAT, max(peaks))
    for key, axes in panels.items():
        _scale(axes, key)
    handles = [Line2D([], [], color=color, linewidth=3) for color in colors]
    names = [run.name for run in runs]
    if len(runs) == 1 and runs[0].resumes:
        handles.append(Line2D([], [], color=_GRAY, linestyle=":"))
        names.append("resumed")
    anchor = (0.6 / _WIDTH, 1 - 0.05 / height)
    legend = figure.legend(
        handles, ["run"] * len(names), loc="upper left", bbox_to_anchor=anchor, ncols=columns, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):  # it would drop a name like `_old`
        text.set_text(name.encode(errors="replace").decode())
    return figure


def _colors(count: int) -> list[Any]:
    if count <= 10:
        return [matplotlib.colormaps["tab10"](index) for index in range(count)]
    return list(matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, count)))


def _panel(figure: Figure, key: str, last_step: float) -> Axes:
    title, note, box = _PANELS[key]
    axes = figure.add_axes(tuple(np.divide(box, np.tile(figure.get_size_inches(), 2))), label=key)
    axes.text(0, 1.03, title, transform=axes.transAxes, size=11, weight="bold")
    axes.text(1, 1.03, note, transform=axes.transAxes, color=_GRAY, ha="right")
    span = max(last_step, 1)
    axes.set_xlim(-0.02 * span, 1.02 * span)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step" if box[1] < 1 else "", color=_GRAY)
    axes.xaxis.set_label_coords(0.5, -0.14)
    axes.yaxis.set_label_coords(0, 0.5)
    return axes


def _plot_run(panels: dict[str, Axes], run: History, color: Any, alone: bool) -> None:
    trained = run.step > 0
    for key, axes in panels.items():
        _curve(axes, run.step[trained], getattr(run, key)[trained], color, stairs=key == "loss_scale")
        if alone and run.resumes:
            upright = axes.get_xaxis_transform()
            axes.vlines(run.resumes, 0, 1, _GRAY, ":", linewidth=0.8, transform=upright)
    shown = _thinned(run.step, np.isfinite(run.val_loss), 30)
    dots: Any = {"color": color, "markeredgecolor": "white", "zorder": 3, "label": "validation"}
    panels["loss"].plot(run.step[shown], run.val_loss[shown], "o", markersize=6.5 if alone else 5.5, **dots)
    crosses: Any = {"color": "crimson" if alone else color, "zorder": 3, "markersize": 5}
    shown = _thinned(run.step, run.skipped, _POINTS)
    panels["loss_scale"].plot(run.step[shown], run.loss_scale[shown], "x", label="skipped", **crosses)
    if len(shown := _thinned(run.step, trained & np.isnan(run.loss), _POINTS)):
        top: Any = {"transform": panels["loss"].get_xaxis_transform(), "label": "not finite"}
        panels["loss"].plot(run.step[shown], np.full(len(shown), 0.98), "x", **top, **crosses)


def _curve(axes: Axes, steps: Column, values: Column, color: Any, stairs: bool) -> None:
    """Draw a series, with a gap wherever a number is missing and a dot for one that has no neighbor."""
    if len(steps) > 2 * _POINTS and not stairs:
        edges = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], _POINTS, endpoint=False)))
        low, high = np.fmin.reduceat(values, edges), np.fmax.reduceat(values, edges)
        counts = np.add.reduceat(np.isfinite(values), edges)
        values = np.add.reduceat(np.nan_to_num(values), edges) / np.where(counts, counts, np.nan)
        steps = np.add.reduceat(steps, edges) / np.diff(edges, append=len(steps))
        axes.fill_between(steps, low, high, color=color, alpha=0.25, linewidth=0.8)
    known = np.pad(np.isfinite(values), 1)
    if (isolated := known[1:-1] & ~known[:-2] & ~known[2:]).any():
        axes.plot(steps[isolated], values[isolated], ".", color=color)
    axes.plot(steps, values, color=color, drawstyle="steps-post" if stairs else "default", label="curve")


def _thinned(steps: Column, wanted: Any, most: int) -> Any:
    """Return the indices of the wanted steps, less those whose markers would hide each other."""
    indices = np.flatnonzero(wanted)
    if len(indices) <= most:
        return indices
    _, firsts = np.unique(steps[indices] * most // max(steps[-1], 1), return_index=True)
    return indices[np.union1d(firsts, [len(indices) - 1])]


def _limit_line(run: History) -> tuple[list[float], list[float]]:
    """Trace the clip limit, which may change at each resume."""
    steps, limits, start = [], [], 0.0
    for end, limit in run.limits:
        if (end := min(end, run.step[-1])) > start:
            steps += [start, end]
            limits += [limit if 0 < limit < math.inf else math.nan] * 2
            start = end
    return steps, limits


def _scale(axes: Axes, key: str) -> None:
    low, high = axes.dataLim.intervaly
    if not np.isfinite([low, high]).all():
        axes.set_yticks([])
        axes.text(0.5, 0.5, "nothing to show", transform=axes.transAxes, color=_GRAY, ha="center")
    elif key == "loss_scale" and low > 0:
        _logarithmic(axes, 2, low / 1.5, high * 1.5)
    elif key in ("loss", "grad_norm") and high > _FLAT * (low := axes.dataLim.minposy):
        _logarithmic(axes, 10, low, high)
    else:
        if key != "loss":
            axes.set_ylim(0, 1.08 * high or 1)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        plain = FuncFormatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if key == "tokens_per_second" else plain)


def _logarithmic(axes: Axes, base: int, low: float, high: float) -> None:
    def label(value: float, _: object) -> str:
        power = str(round(math.log(value, base))).translate(_SUPERSCRIPTS)
        return f"{value:g}" if (value == 1 if base == 2 else 1e-3 <= value <= 1e4) else f"{base}{power}"

    margin = (high / low) ** 0.05
    first, last = math.ceil(math.log(low / margin, base)), math.floor(math.log(high * margin, base))
    powers = range(first, last + 1, max(1, math.ceil((last - first + 1) / 6)))
    ticks = [float(base) ** power for power in powers]
    if base == 10 and len(ticks) < 3 and low >= 1e-3 and high <= 1e4:
        ticks += [3 * 10.0**power for power in range(first - 1, last + 1)]
    axes.set_yscale("log", base=base, nonpositive="mask")
    axes.set_ylim(low / margin, high * margin)
    axes.yaxis.set_major_locator(FixedLocator(sorted(ticks)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(label))
