"""What a code object may read and write, such as `self.hp.gamma`, found without running it.

The bytecode is run on a stack of expressions. Any instruction that is not known here ends those on
the stack, and their values *escape*: anything may be done with them. So the instructions of a later
Python make the result more cautious, and not wrong.
"""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple


class Constant(NamedTuple):
    value: Any


class Variable(NamedTuple):
    name: str
    scope: Literal["argument", "closure", "global", "assigned"]  # the last may hold anything


class Import(NamedTuple):
    module: str  # "" for the code's own


class Attribute(NamedTuple):
    of: "Expression"
    name: str
    called: bool = False


class NamedAttribute(NamedTuple):
    """An attribute whose name is a value, as in a call of `getattr`."""

    of: "Expression"
    name: "Expression"


class Item(NamedTuple):
    of: "Expression"
    key: "Expression"


class Length(NamedTuple):
    of: "Expression"


class Operation(NamedTuple):
    symbol: str  # such as "%" or "<"; "bool" for a truth test
    operands: tuple["Expression", ...]


Expression = Constant | Variable | Import | Attribute | NamedAttribute | Item | Length | Operation
Use = Literal["escape", "identity", "store"]


class Access(NamedTuple):
    expression: Expression
    use: Use
    line: int | None


class LooseName(NamedTuple):
    """An attribute of an object that no expression gives, such as a loop's variable."""

    name: str
    use: Literal["read", "call", "store", "look for"]  # the last may find it missing


@dataclass
class Accesses:
    known: list[Access] = field(default_factory=list)
    loose: dict[LooseName, int | None] = field(default_factory=dict)  # with their lines
    any_name: bool = False  # the code works out attributes' names as it runs


_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars", "attrgetter", "methodcaller"}
_NO_VALUES = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME", "MAKE_CELL", "NOT_TAKEN"}
_TRUTH_TESTS = ("IF_TRUE", "IF_FALSE", "TO_BOOL", "UNARY_NOT")


@functools.lru_cache(maxsize=4096)
def accesses_of(code: CodeType, first_line: int) -> Accesses:
    """`first_line` is only for the cache, since code that has moved may compare equal."""
    stack = _Stack(code)
    for instruction in stack.instructions:
        stack.run(instruction)
    stack.end()
    return stack.accesses


class _Stack:
    """It holds only the top of the real stack: as far down as the expressions are known."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self.accesses = Accesses()
        self._code = code
        self._entries: list[tuple[Expression, int | None]] = []
        self._line: int | None = None
        self._assigned = {
            name
            for each in self.instructions
            if each.opname.startswith(("STORE_FAST", "STORE_DEREF"))
            for name in _names(each)
        }

    def run(self, instruction: dis.Instruction) -> None:
        if instruction.is_jump_target:
            self.end()
        self._line = instruction.positions.lineno if instruction.positions else None
        if instruction.opname in _NO_VALUES:
            return
        if not (self._run_variable(instruction) or self._run_operator(instruction)):
            self.end()

    def end(self) -> None:
        while self._entries:
            self._pop("escape")

    def _run_variable(self, instruction: dis.Instruction) -> bool:
        op = instruction.opname
        name = instruction.argval
        if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._push(Constant(name))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._push(Variable(name, "global"))
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._note(Variable(name, "global"), "store")
            return False
        elif op in ("STORE_DEREF", "DELETE_DEREF"):
            self._note(self._local(name), "store")
            return False
        elif op == "IMPORT_NAME":
            self._note(Import(name), "escape")
            return False
        elif op == "LOAD_DEREF":
            self._load(name)
        elif op.startswith("STORE_FAST_LOAD"):
            self.end()
            self._load(name[1])
        elif op.startswith("LOAD_") and instruction.opcode in (*dis.haslocal, *dis.hasfree):
            for each in _names(instruction):
                if each in self._code.co_cellvars + self._code.co_freevars:
                    self.end()  # a cell for an inner function, whose own frames are watched
                    self._note(self._local(each), "identity")
                else:
                    self._load(each)
        else:
            return False
        return True

    def _run_operator(self, instruction: dis.Instruction) -> bool:
        op = instruction.opname
        name = instruction.argval
        depth = len(self._entries)
        called = op == "LOAD_METHOD" or "NULL" in instruction.argrepr
        self.accesses.any_name |= op == "MATCH_CLASS"
        if op in ("LOAD_ATTR", "LOAD_METHOD") and depth:
            self.accesses.any_name |= name in ("attrgetter", "methodcaller")
            self._push(Attribute(self._take(), name, called))
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            self.accesses.any_name |= name == "__dict__"
            self.accesses.loose[LooseName(name, "call" if called else "read")] = self._line
            return False
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            if depth:
                self._note(Attribute(self._take(), name), "store")
            else:
                self.accesses.loose[LooseName(name, "store")] = self._line
            return False
        elif (op == "BINARY_SUBSCR" or instruction.argrepr == "[]") and depth >= 2:
            key = self._take()
            self._push(Item(self._take(), key))
        elif op in ("STORE_SUBSCR", "DELETE_SUBSCR") and depth >= 2:
            key = self._take()
            self._note(Item(self._take(), key), "store")
            return False
        elif op in ("BINARY_OP", "COMPARE_OP") and depth >= 2:
            right = self._take()
            symbol = instruction.argrepr.removeprefix("bool(").rstrip(")")
            self._push(Operation(symbol, (self._take(), right)))
        elif op.endswith(_TRUTH_TESTS) and depth:
            self._push(Operation("bool", (self._take(),)))
            return False
        elif (op.endswith("NONE") or op == "IS_OP") and op.startswith(("POP_JUMP", "IS_")):
            for _ in range(min(depth, 2 if op == "IS_OP" else 1)):
                self._pop("identity")
            return False
        elif op == "COPY" and depth >= name:
            self._entries.append(self._entries[-name])
        elif op == "SWAP" and depth >= name:
            self._entries[-1], self._entries[-name] = self._entries[-name], self._entries[-1]
        else:
            return op == "CALL" and depth > name and self._run_call(name)
        return True

    def _run_call(self, count: int) -> bool:
        match [expression for expression, _ in self._entries[-count - 1 :]]:
            case [Variable("len", "global"), of]:
                result: Expression = Length(of)
            case [Variable("globals", "global")]:
                result = Attribute(Import(""), "__dict__")
            case [Variable("getattr" | "hasattr", "global"), of, name, *defaults]:
                for default in defaults:
                    self._note(default, "escape")
                result = NamedAttribute(of, name)
            case _:
                return False
        is_found = self._entries[-count - 1][0] == Variable("hasattr", "global")
        del self._entries[-count - 1 :]
        self._push(Operation("hasattr", (result,)) if is_found else result)
        return True

    def _local(self, name: str) -> Variable:
        return Variable(name, "closure" if name in self._code.co_freevars else "argument")

    def _load(self, name: str) -> None:
        if name in self._assigned:  # it may still hold what it was given
            self._note(self._local(name), "escape")
            self._push(Variable(name, "assigned"))
        else:
            self._push(self._local(name))

    def _push(self, expression: Expression) -> None:
        self._entries.append((expression, self._line))

    def _take(self) -> Expression:
        return self._entries.pop()[0]

    def _pop(self, use: Use) -> None:
        expression, line = self._entries.pop()
        if isinstance(expression, Variable):
            self.accesses.any_name |= expression.name in _BY_NAME
        if not isinstance(expression, Constant):
            self.accesses.known.append(Access(expression, use, line))

    def _note(self, expression: Expression, use: Use) -> None:
        self.accesses.known.append(Access(expression, use, self._line))


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two variables."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)
