"""What E2B adds to Jupyter's results in Python: `json`, `data`, `chart` and saved images."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import orjson
from IPython.core.formatters import BaseFormatter
from IPython.display import display
from PIL.Image import Image

MAX_TABLE_VALUES = 2_000_000
"""A larger table has only its usual abridged forms."""


def as_json(value: Any, convert: Callable[[Any], Any] | None = None) -> Any:
    """`value` as JSON can hold it. NaN becomes null, since JavaScript could not parse it."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.loads(orjson.dumps(value, convert, options))


def is_a(value: Any, module: str, name: str) -> bool:
    """Does not import the module: a value of one of its classes has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def collection(value: Any) -> Any:
    return as_json(value) if isinstance(value, list | dict) else None


def table(value: Any) -> Any:
    if not is_a(value, "pandas", "DataFrame") or value.size > MAX_TABLE_VALUES:
        return None
    pandas = sys.modules["pandas"]

    def convert(item: Any) -> str | None:
        if item is pandas.NA or item is pandas.NaT:
            return None
        return str(item.isoformat() if isinstance(item, pandas.Timestamp) else item)

    columns = {str(name): column.tolist() for name, column in value.items()}
    return as_json(columns, convert) if len(columns) == len(value.columns) else None


def chart(value: Any) -> Any:
    if not is_a(value, "matplotlib.figure", "Figure"):
        return None
    from . import charts

    return as_json(charts.of_figure(value))


class Formatter(BaseFormatter):
    """Tries a function, and then the formatter whose place it has taken."""

    def __init__(self, form: Callable[[Any], Any], otherwise: Any, **options: Any) -> None:
        super().__init__(**options)
        self._form, self._otherwise = form, otherwise

    def __call__(self, value: Any) -> Any:
        try:
            formatted = self._form(value)
        # The value has no such form. It still has its others, and the cell has not failed.
        except Exception:
            formatted = None
        if formatted is None and self._otherwise:
            return self._otherwise(value)
        return formatted


def install(shell: Any) -> None:
    formatters = shell.display_formatter.formatters
    for kind, form in {
        "application/json": collection,
        "e2b/data": table,
        "e2b/chart": chart,
    }.items():
        formatters[kind] = Formatter(form, formatters.get(kind), parent=shell.display_formatter)

    plain_save = Image.save

    @functools.wraps(plain_save)
    def save_and_display(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        plain_save(image, fp, *arguments, **options)
        # Some modes have no PNG form, and IPython would report that as the cell's error.
        if isinstance(fp, str) and image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
            display(image)

    Image.save = save_and_display
