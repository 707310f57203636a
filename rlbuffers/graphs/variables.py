"""The variables through which a function reaches its modules and tensors."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Variable = Callable[[], Any]  # reads its value, or None


def variables_of(function: Any) -> Iterator[Variable]:
    """A method's instance and its attributes, and the function's own closure and globals."""
    if (owner := getattr(function, "__self__", function)) is not function or not hasattr(
        function, "__code__"
    ):
        yield lambda: owner
        for name in getattr(owner, "__dict__", ()):
            yield functools.partial(getattr, owner, name, None)
    plain = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(plain):
        for name in plain.__code__.co_names:
            yield functools.partial(plain.__globals__.get, name)
        for cell in plain.__closure__ or ():
            yield functools.partial(_contents, cell)


def attributes_of(module: nn.Module) -> Iterator[Variable]:
    """They do not keep the module itself alive. torch holds parameters and children in dicts."""
    own = vars(module)
    for names in (own, *(value for value in own.values() if isinstance(value, dict))):
        for name in names:
            yield functools.partial(names.get, name)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has no value now
        return None
