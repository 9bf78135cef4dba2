"""Reads the data of a chart back from a matplotlib figure, in the shapes that E2B's SDKs know."""

import re
import sys
from typing import Any

import numpy
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.dates import num2date
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Wedge
from matplotlib.ticker import ScalarFormatter

Chart = dict[str, Any]

MAX_POINTS = 500_000
"""A chart with more is of the type `unknown`."""


def of_figure(figure: Any) -> Chart | None:
    all_axes = [it for it in figure.axes if it.has_data() and it.get_label() != "<colorbar>"]
    charts = [of_axes(axes) for axes in all_axes]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def of_axes(axes: Any) -> Chart:
    # Lines such as `axhline` are not in the data's coordinates, and empty ones are for legends.
    lines = [it for it in axes.lines if it.get_transform() == axes.transData]
    found = None
    if not axes.images and axes.name == "rectilinear":
        found = pie(axes) or bars(axes, lines) or boxes(axes, lines) or points(axes, lines)
    return {"title": axes.get_title() or None} | (found or {"type": "unknown", "elements": []})


def pie(axes: Any) -> Chart | None:
    if not axes.patches or not all(isinstance(it, Wedge) for it in axes.patches):
        return None
    # matplotlib computes the angles in single precision.
    elements = [
        {"label": it.get_label(), "angle": round(float(it.theta2 - it.theta1), 4), "radius": it.r}
        for it in axes.patches
    ]
    return {"type": "pie", "elements": elements}


def bars(axes: Any, lines: list[Any]) -> Chart | None:
    groups = [it for it in axes.containers if isinstance(it, BarContainer)]
    if not groups or axes.collections:
        return None
    along = int(groups[0].orientation == "horizontal")
    # An error bar stays at its bar's place. Any other line is a plot of its own.
    if any(len(numpy.unique(it.get_xydata()[:, along])) > 1 for it in lines):
        return None
    name_of = namer([axes.xaxis, axes.yaxis][along])
    elements = [
        {
            "label": name_of(bar.get_center()[along]),
            "group": label_of(group, f"Group {number}"),
            "value": float([bar.get_height(), bar.get_width()][along]),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", "elements": elements} | axis_labels(axes, is_swapped=bool(along))


def boxes(axes: Any, lines: list[Any]) -> Chart | None:
    """Each box is drawn as its outline, two whiskers, perhaps two caps, the median, and markers."""
    groups: list[list[Any]] = []
    for part in axes.get_children():
        if isinstance(part, PathPatch) or (part in lines and is_outline(part)):
            groups.append([])
        elif isinstance(part, Line2D) and part in lines and groups:
            groups[-1].append(part)
    elements, along = [], 0
    for group in groups:
        strokes = [it.get_xydata() for it in group if it.get_linestyle() != "None"]
        if len(strokes) < 3 or any(len(stroke) != 2 for stroke in strokes):
            return None
        low, high, median = strokes[0], strokes[1], strokes[4 if len(strokes) > 4 else 2]
        along = int(median[0][0] == median[1][0])
        place, value = low[0][along], 1 - along
        if any(end[along] != place for end in [*low, *high]):
            return None
        # The mean's marker is a triangle.
        markers = [it for it in group if it.get_linestyle() == "None" and it.get_marker() != "^"]
        numbers = {"min": low[1], "first_quartile": low[0], "median": median[0]}
        numbers |= {"third_quartile": high[0], "max": high[1]}
        elements.append(
            {name: float(point[value]) for name, point in numbers.items()}
            | {"label": namer([axes.xaxis, axes.yaxis][along])(place)}
            | {"outliers": [float(point[value]) for it in markers for point in it.get_xydata()]}
        )
    labels = axis_labels(axes, is_swapped=bool(along))
    return {"type": "box_and_whisker", "elements": elements} | labels if elements else None


def is_outline(line: Any) -> bool:
    corners = line.get_xydata()
    is_closed = len(corners) in (5, 11) and bool((corners[0] == corners[-1]).all())
    return is_closed and line.get_linestyle() != "None"


def points(axes: Any, lines: list[Any]) -> Chart | None:
    lines = [it for it in lines if len(it.get_xydata())]
    drawn = [it for it in axes.collections if any(len(path) for path in it.get_paths())]
    dots = [it for it in drawn if isinstance(it, PathCollection)]
    # One type cannot hold both, and the half of a chart would pass for the whole.
    if axes.patches or len(dots) != len(drawn) or bool(lines) == bool(dots):
        return None
    series = [(label_of(it, f"Line {n}"), it.get_xydata()) for n, it in enumerate(lines)]
    series += [(label_of(it, f"Group {n}"), it.get_offsets()) for n, it in enumerate(dots)]
    if sum(len(data) for _, data in series) > MAX_POINTS:
        return None
    elements = []
    for label, data in series:
        x, y = numpy.ma.filled(data, numpy.nan).T.tolist()
        pairs = zip(in_units(axes.xaxis, x), in_units(axes.yaxis, y), strict=True)
        elements.append({"label": label, "points": list(pairs)})
    chart: Chart = {"type": "line" if lines else "scatter", "elements": elements}
    for name, axis in {"x": axes.xaxis, "y": axes.yaxis}.items():
        scale, ticks = scale_of(axis), [float(it) for it in axis.get_ticklocs()]
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = in_units(axis, ticks) if scale == "datetime" else ticks
        chart[f"{name}_tick_labels"] = [it.get_text() for it in axis.get_ticklabels()]
    return chart | axis_labels(axes, is_swapped=False)


def scale_of(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter or converter == "PeriodConverter":
        return "datetime"
    return "categorical" if converter == "StrCategoryConverter" else str(axis.get_scale())


def in_units(axis: Any, numbers: list[float]) -> list[Any]:
    """The dates or categories that matplotlib has turned into these numbers."""
    scale = scale_of(axis)
    if scale == "categorical":
        return list(axis.get_major_formatter().format_ticks(numbers))
    if scale != "datetime":
        return numbers

    def date(number: float) -> Any:
        # pandas counts the periods of a regular time series.
        if frequency := getattr(axis, "freq", None):
            return sys.modules["pandas"].Period(ordinal=int(number), freq=frequency).start_time
        return num2date(number)

    return [date(it).isoformat() if numpy.isfinite(it) else None for it in numbers]


def namer(axis: Any) -> Any:
    """A function that names a place on `axis`."""
    if scale_of(axis) == "datetime":
        return lambda place: in_units(axis, [place])[0]
    ticks, labels = axis.get_ticklocs(), axis.get_ticklabels()
    if isinstance(axis.get_major_formatter(), ScalarFormatter) or not labels:
        return lambda place: f"{place:.12g}"
    return lambda place: labels[numpy.abs(ticks - place).argmin()].get_text()


def label_of(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def axis_labels(axes: Any, is_swapped: bool) -> Chart:
    """As on E2B, `x` is the axis of the categories, also where that is the vertical one."""
    labels = [axes.get_xlabel(), axes.get_ylabel()]
    fields: Chart = {}
    for name, label in zip("yx" if is_swapped else "xy", labels, strict=True):
        unit = re.search(r"(?<=\s\()[^)]+(?=\))|(?<=\[)[^]]+(?=])", label)
        fields |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[0]}
    return fields
