"""Arithmetic on Python numbers that ends in a test, such as `step % 2 == 0`.

Such a number may change at every call. A graph depends only on the outcome, so that is guarded.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

TESTS: dict[str, Callable[..., Any]] = {
    "bool": bool,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
OPERATORS = TESTS | {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or issubclass(type(value), np.number)


class Number(NamedTuple):
    """`read` works it out anew. Its `sources` are the slots and buffers that it comes from."""

    read: Callable[[], Any]
    sources: tuple[Any, ...]
    variable: str
    key: tuple[Any, ...]  # equal for the same sources and constants

    @classmethod
    def constant(cls, value: Any) -> "Number":
        return cls(lambda: value, (), "", (value,))

    @classmethod
    def of(cls, read: Callable[[], Any], source: Any, variable: str) -> "Number":
        return cls(read, (source,), variable, (id(source),))

    @classmethod
    def combined(cls, symbol: str, operands: list["Number"]) -> "Number":
        function = OPERATORS[symbol]
        reads = [operand.read for operand in operands]

        def read() -> Any:
            try:
                return function(*map(operator.call, reads))
            except (ArithmeticError, TypeError):  # as in `n and step % n`, where it never runs
                return None

        return cls(
            read,
            tuple(source for operand in operands for source in operand.sources),
            next((operand.variable for operand in operands if operand.variable), ""),
            tuple(operand.key for operand in operands),
        )
