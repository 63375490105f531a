"""Figures, their targets, and the tables that show them."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import chain

OURS = "kvcached"


@dataclass
class Check:
    """A quantity that has a target, with one value for each repeat. The median decides."""

    name: str
    values: list
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        """None where no target applies."""
        middle = statistics.median(self.values)
        if self.at_least is not None:
            return middle >= self.at_least
        return None if self.at_most is None else middle <= self.at_most

    @property
    def heading(self):
        if self.at_least is not None:
            return f"{self.name}, target ≥ {self.at_least:g}"
        return self.name if self.at_most is None else f"{self.name}, target ≤ {self.at_most:g}"


@dataclass
class Figure:
    """One row of the table that `measure` names."""

    measure: str
    point: str
    samples: dict
    """By column, one value for each repeat."""
    checks: list = field(default_factory=list)

    def compare(self, name, over, under, best=min, **target):
        """Add the ratio of two columns, repeat by repeat, if both were measured.

        Of a list of columns, the one with the `best` median stands for all.
        """
        sides = [
            [
                self.samples[key]
                for key in ([side] if isinstance(side, str) else side)
                if key in self.samples
            ]
            for side in (over, under)
        ]
        if all(sides):
            pairs = zip(*(best(side, key=statistics.median) for side in sides), strict=True)
            self.checks.append(
                Check(name, [a / b if b else a * math.inf for a, b in pairs], **target)
            )
        return self

    def require(self, column, **target):
        """Hold a column itself to a target."""
        self.checks.append(Check(column, self.samples.pop(column), **target))
        return self


def by_column(repeats, measure=lambda value: value):
    """Turn one dict for each repeat into one list for each key."""
    return {key: [float(measure(each[key])) for each in repeats] for key in repeats[0]}


def by_measure(figures):
    groups = {}
    for figure in figures:
        groups.setdefault(figure.measure, []).append(figure)
    return groups


def line(figure):
    cells = "; ".join(f"{name} {cell}" for name, cell in _cells(figure, with_targets=True).items())
    return f"{figure.measure} | {figure.point} | {cells}"


def tables(figures):
    """Markdown. A cell is the median, and in brackets the range over repeats."""
    for measure, rows in by_measure(figures).items():
        headings = {}
        for check in chain(*(row.checks for row in rows)):
            headings.setdefault(check.name, set()).update({check.heading} - {check.name})
        # A column's target goes in its heading, unless it differs from row to row.
        shared = all(len(each) <= 1 for each in headings.values())
        cells = [_cells(row, with_targets=not shared) for row in rows]
        columns = sorted(dict.fromkeys(chain(*cells)), key=headings.__contains__)
        names = [min(headings[key]) if shared and headings.get(key) else key for key in columns]
        lines = [[measure, *names], ["---"] * (1 + len(columns))]
        lines += [
            [row.point, *(cell.get(key, "") for key in columns)]
            for row, cell in zip(rows, cells, strict=True)
        ]
        yield "\n".join(f"| {' | '.join(each)} |" for each in lines)


def _cells(figure, with_targets):
    cells = {name: _spread(values) for name, values in figure.samples.items()}
    for check in figure.checks:
        target = check.heading.removeprefix(check.name) if with_targets else ""
        verdict = {None: "", True: ", met", False: ", **missed**"}[check.met]
        cells[check.name] = f"{_spread(check.values)}{target}{verdict}"
    return cells


def _spread(values):
    middle, low, high = map(_number, (statistics.median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value):
    if not math.isfinite(value) or value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.9 <= value < 1.2 else f"{value:#.3g}".rstrip(".")
