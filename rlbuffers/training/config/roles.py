"""What a setting means for a run's identity. Resuming and the report both go by it."""

import dataclasses
import enum
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints

T = TypeVar("T")


class Role(enum.Enum):
    TASK = enum.auto()  # no resume may change it
    START = enum.auto()  # of the learning, but it acts only at step 0, so no resume may change it
    LEARNING = enum.auto()  # only resume=RUN may change it, and the change is kept with its step
    # Any resume may change the others.
    RUNNING = enum.auto()  # how long, where and how fast it runs; the report tells such runs apart
    SCORING = enum.auto()  # what an evaluation estimates; the report tells such runs apart
    WATCHING = enum.auto()  # the report ignores it


Task = Annotated[T, Role.TASK]
Start = Annotated[T, Role.START]
Learning = Annotated[T, Role.LEARNING]
Running = Annotated[T, Role.RUNNING]
Scoring = Annotated[T, Role.SCORING]
Watching = Annotated[T, Role.WATCHING]


@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """Annotates a group of free keys with what holds for some of them.

    roles: those that differ from the group's.
    absent: how a run behaves that lacks the key, as one of an earlier release may.
    """

    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    absent: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Setting(NamedTuple):
    role: Role
    value: Any


class Roles:
    """Reads a schema's annotations, and refuses one in which a setting has no role.

    `base` has the values of the settings that a config may leave out.
    """

    def __init__(self, schema: type, base: Mapping[str, Any] | None = None) -> None:
        self._roles: dict[str, Role] = {}
        self.absent = dict(flattened(_canonical(base or {})))  # by dotted key
        self._read(schema, "")

    def _read(self, schema: type, prefix: str) -> None:
        hints = get_type_hints(schema, include_extras=True)
        for field in dataclasses.fields(schema):
            key, hint = prefix + field.name, hints[field.name]
            if isinstance(hint, type) and dataclasses.is_dataclass(hint):
                self._read(hint, f"{key}.")
                continue
            for note in get_args(hint):
                if isinstance(note, Role):
                    self._roles[key] = note
                elif isinstance(note, Keys):
                    self._roles |= {f"{key}.{name}": role for name, role in note.roles.items()}
                    self.absent |= {f"{key}.{name}": value for name, value in note.absent.items()}
            if key not in self._roles:
                raise TypeError(f"The setting {key} has no role. Annotate it, as in Learning[int].")
            if field.default is not dataclasses.MISSING:
                self.absent[key] = _canonical(field.default)

    def of(self, key: str) -> Role:
        """A key that the schema lacks, as one of a later release may, counts as learning."""
        while key and key not in self._roles:
            key = key.rpartition(".")[0]
        return self._roles.get(key, Role.LEARNING)

    def settings(self, config: Mapping[str, Any]) -> dict[str, Setting]:
        """Flattens a config to dotted keys, without those that act as their absence does."""
        return {
            key: Setting(self.of(key), value)
            for key, value in flattened(_canonical(config))
            if key not in self.absent or value != self.absent[key]
        }


def flattened(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def identity(value: Any) -> str:
    """Returns text to compare values by. Unlike `==`, it holds NaN equal to itself."""
    return json.dumps(value, sort_keys=True, default=repr)


def as_text(value: Any) -> str:
    """Writes a value on one line, much as a command would give it."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)


def _canonical(value: Any) -> Any:
    """`5e5` and `500000` are one setting."""
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
