"""`Labels`: holds the names in a dataset's pandas objects against each other."""

import os
import sys
from typing import Any


class Labels:
    """The first value of each field sets the order of its columns, and `next_obs` follows `obs`."""

    def __init__(self) -> None:
        self._columns: dict[str, list[Any]] = {}  # by field
        self._rows: tuple[str, Any] | None = None  # the first argument with an index, and the index

    def aligned(self, value: Any, name: str) -> Any:
        """A DataFrame, or a list with a Series for each step, in its field's order of columns."""
        if (pandas := sys.modules.get("pandas")) is None:
            return value
        if isinstance(value, pandas.DataFrame | pandas.Series):
            self._require_same_rows(value.index, name)
        if isinstance(value, pandas.DataFrame):
            order = self._order(list(value.columns), name)
            return value if order is None else value.iloc[:, order]
        if isinstance(value, list | tuple) and value and isinstance(value[0], pandas.Series):
            return [self._step(s, name) if isinstance(s, pandas.Series) else s for s in value]
        return value

    def _step(self, step: Any, name: str) -> Any:
        order = self._order(list(step.index), name)
        return step if order is None else step.iloc[order]

    def _order(self, given: list[Any], name: str) -> list[int] | None:
        """Where the field's columns are among the given ones. None takes them as they come."""
        field = name.removeprefix("next_")
        wanted = self._columns.setdefault(field, given)
        if given == wanted or len(given) != len(wanted):  # the check of shapes refuses the second
            return None
        for spelling in (list, _stems, _lowered, lambda labels: _stems(_lowered(labels))):
            ours, theirs = spelling(wanted), spelling(given)
            if set(ours) == set(theirs) and len(set(ours)) == len(ours):
                return [theirs.index(label) for label in ours]
        ours = _lowered(wanted)
        pairs = zip(_lowered(given), ours, strict=True)
        if any(isinstance(label, str) and label != own and label in ours for label, own in pairs):
            raise ValueError(
                f"{name} has the columns {given}, but {field} has {wanted}. Give them the same "
                f"names, or pass .to_numpy() to match them by position."
            )
        return None

    def _require_same_rows(self, index: Any, name: str) -> None:
        self._rows = self._rows or (name, index)
        first, rows = self._rows
        if len(index) != len(rows) or index.equals(rows):
            return
        if index.isin(rows).all() and rows.isin(index).all():
            raise ValueError(
                f"{name} has the rows of {first} in another order. Sort them alike, or pass "
                f".to_numpy() to match them by position."
            )


def _lowered(labels: list[Any]) -> list[Any]:
    return [label.lower() if isinstance(label, str) else label for label in labels]


def _stems(labels: list[Any]) -> list[str]:
    """The labels without what they all begin and end with, such as "next_"."""
    names = [str(label) for label in labels]
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    end = len(os.path.commonprefix([name[start:][::-1] for name in names]))  # noqa: RUF071
    return [name[start : len(name) - end] for name in names]
