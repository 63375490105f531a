"""One picture for each benchmark, with a panel for each measure."""

import statistics
from itertools import chain

from matplotlib.figure import Figure as Canvas

from benchmarks.rig.report import OURS, by_measure

_PANELS = 3
_COLOURS = ["tab:orange", "tab:green", "tab:red", "tab:purple", "tab:brown", "tab:pink"]


def draw(title, figures, path):
    groups = [rows for rows in by_measure(figures).values() if any(r.samples for r in rows)]
    if not (groups := groups[:_PANELS]):
        return
    canvas = Canvas((max(7.5, 4.4 * len(groups)), 4), dpi=80, layout="constrained")
    names = list(dict.fromkeys(name for rows in groups for row in rows for name in row.samples))
    others = iter(_COLOURS * len(names))
    colours = {
        name: "tab:blue" if name == OURS else "silver" if "unlimited" in name else next(others)
        for name in names
    }
    handles = {}
    for axes, rows in zip(canvas.subplots(1, len(groups), squeeze=False)[0], groups, strict=True):
        handles |= _panel(axes, rows, colours)
    canvas.suptitle(title)
    canvas.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    canvas.savefig(path)


def _panel(axes, rows, colours):
    names = [name for name in colours if any(name in row.samples for row in rows)]
    width, handles = 0.8 / len(names), {}
    for index, name in enumerate(names):
        points = [(x, row.samples[name]) for x, row in enumerate(rows) if name in row.samples]
        middles = [statistics.median(values) for _, values in points]
        handles[name] = axes.bar(
            [x - 0.4 + (index + 0.5) * width for x, _ in points],
            middles,
            width,
            color=colours[name],
            yerr=[
                [
                    abs(end(values) - middle)
                    for (_, values), middle in zip(points, middles, strict=True)
                ]
                for end in (min, max)
            ],
            error_kw={"linewidth": 0.7},
        )
    values = [value for row in rows for value in chain(*row.samples.values()) if value > 0]
    if values and max(values) > 30 * min(values):
        axes.set_yscale("log")
    labels = [row.point for row in rows]
    slant = {"rotation": 25, "ha": "right"} if sum(map(len, labels)) > 45 else {}
    axes.set_xticks(range(len(rows)), labels, fontsize=8, **slant)
    axes.set_title(rows[0].measure, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    return handles
