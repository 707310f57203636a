"""What the write kernel is compiled for: the types of one call's arguments, and where they go."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rlbuffers.memory.field import Field, type_name
from rlbuffers.replay.adding.step import FLAG, PRIORITY
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.settings import Settings

ABSENT = -1  # in the place of an argument's number

# A step's fault is the label of the argument with a bad value, or one of these. Of several, the
# largest is kept. Any that is negative stands for none.
NO_FAULT = -2
NO_FINAL = 1 << 20
NOT_SLIDING = NO_FINAL + 1  # plus the number of the leaf

_WARP_ELEMENTS = 256
_WARP = 32
_MOST_WARPS = 4
_WORD_BYTES = 4


class Argument(NamedTuple):
    """One tensor of a call."""

    number: int
    label: int  # its place in `named_arguments`
    given: str  # its type
    stored: str
    elements: int = 1  # for each environment
    clamps: bool = False
    finite: bool = False
    unsigned: bool = False  # nothing below 0
    fraction: bool = False  # nothing above 1


class Move(NamedTuple):
    """How one leaf gets into a row. Sizes count elements of the stored type."""

    number: int
    new: int  # the argument with the step's own value: next_obs, the action or an extra
    obs: int
    final: int
    stand_in: int  # obs, if it may take the place of a final observation
    offset: int
    row_elements: int
    frame_elements: int
    run_elements: int  # the runs of a stack's frames alternate
    stack: int
    columns: int  # of a tile


class Form(NamedTuple):
    """The rest. The first members are numbers of arguments."""

    terminated: int
    truncated: int
    reward: int
    discount: int
    priority: int
    mask: int
    final_given: int
    positions: int  # for each ring, where its step is in the arguments, or -1
    tile: int  # rings in a program
    warps: int
    stack: int
    rewards: int
    discounts: int
    has_final: bool
    same_step: bool
    next_step: bool
    counts_restarts: bool
    final_required: bool
    reports_bad_steps: bool


class Present(NamedTuple):
    """Which optional tensors follow the usual ones, in this order."""

    final: bool
    discount: bool
    priority: bool
    final_given: bool
    mask: bool
    positions: bool
    same_step: bool


def named_arguments(settings: Settings) -> list[tuple[str, Field]]:
    """Those of `flat_values`, the final observation's leaves, and then the optional ones."""
    schema = settings.schema
    obs = [(leaf.name.removeprefix("obs"), leaf.field) for leaf in schema.leaves["obs"]]
    return [
        *((f"obs{part}", field) for part, field in obs),
        *((f"next_obs{part}", field) for part, field in obs),
        *((leaf.name, leaf.field) for leaf in schema.all_leaves[len(obs) :]),
        *(("terminated", FLAG), ("truncated", FLAG), ("reward", schema.reward)),
        *((f"final_obs{part}", field) for part, field in obs),
        *(("discount", schema.discount or FLAG), ("priority", PRIORITY), ("mask", FLAG)),
    ]


def described(
    settings: Settings, dtypes: Sequence[torch.dtype], present: Present, aligned: bool
) -> tuple[Form, tuple[Argument, ...], tuple[Move, ...]]:
    """`aligned` is whether all tensors begin at a multiple of four bytes."""
    schema, named = settings.schema, named_arguments(settings)
    obs_leaves = len(schema.leaves["obs"])
    label_of = {name: label for label, (name, _) in enumerate(named)}
    reward = label_of["reward"]
    labels = {i: i for i in range(reward + 1 + obs_leaves * present.final)}
    optional = iter(range(len(labels), len(dtypes)))
    discount, priority, final_given, mask, positions = (
        next(optional) if is_there else ABSENT for is_there in present[1:6]
    )
    labels |= {
        discount: label_of["discount"],
        priority: label_of["priority"],
        mask: label_of["mask"],
    }
    arguments = [
        _argument(i, labels[i], dtype, named[labels[i]])
        if i in labels
        else Argument(i, ABSENT, type_name(dtype), type_name(dtype))
        for i, dtype in enumerate(dtypes)
    ]
    moves = []
    for number, leaf in enumerate(schema.all_leaves):
        is_obs = number < obs_leaves
        final = reward + 1 + number if is_obs and present.final else ABSENT
        obs = number if is_obs else ABSENT
        stands_in = present.same_step and settings.missing_final == "drop"
        sources = (obs_leaves + number, obs, final, obs if stands_in else ABSENT)
        used = [i for i in sources if i != ABSENT]
        width = leaf.field.store.itemsize
        if aligned and _moves_as_words(leaf, [dtypes[i] for i in used]):
            width, words = _WORD_BYTES, leaf.field.stack * leaf.frame_bytes // _WORD_BYTES
            for i in used:
                arguments[i] = Argument(i, i, "int32", "int32", words)
        if leaf.frame_bytes:
            run = leaf.inner * leaf.field.store.itemsize
            sizes = (leaf.offset, schema.row_bytes, leaf.frame_bytes, run)
            members = [number, *sources, *(size // width for size in sizes), leaf.field.stack, 0]
            moves.append(Move(*members))
    widest = _power_of_two(max((move.frame_elements for move in moves), default=1))
    warps = min(max(widest // _WARP_ELEMENTS, 1), _MOST_WARPS)
    form = Form(
        terminated=reward - 2,
        truncated=reward - 1,
        reward=reward,
        discount=discount,
        priority=priority,
        mask=mask,
        final_given=final_given,
        positions=positions,
        tile=min(max(_WARP_ELEMENTS // widest, 1), _WARP),
        warps=warps,
        stack=schema.stack,
        rewards=schema.rewards,
        discounts=schema.discounts,
        has_final=present.final,
        same_step=present.same_step,
        next_step=settings.autoreset == "next_step",
        counts_restarts=settings.autoreset is None,
        final_required=settings.missing_final == "raise",
        reports_bad_steps=settings.on_bad_step == "raise",
    )
    columns = (min(_power_of_two(move.frame_elements), warps * _WARP_ELEMENTS) for move in moves)
    tiled = tuple(move._replace(columns=n) for move, n in zip(moves, columns, strict=True))
    return form, tuple(arguments), tiled


def _argument(number: int, label: int, dtype: torch.dtype, named: tuple[str, Field]) -> Argument:
    name, field = named
    unsigned = name in ("discount", "priority")
    finite = (field.finite or name == "reward" or unsigned) and field.store.is_floating_point
    types, clamps = (type_name(dtype), type_name(field.store)), field.overflow == "clamp"
    checks = (clamps, finite, unsigned, name == "discount")
    return Argument(number, label, *types, math.prod(field.shape), *checks)


def _moves_as_words(leaf: Leaf, dtypes: list[torch.dtype]) -> bool:
    """Whether its values, such as the bytes of an image, need no look and can go four at a time."""
    field = leaf.field
    as_given = all(dtype == field.store for dtype in dtypes) and not field.finite
    whole_words = math.gcd(leaf.inner * field.store.itemsize, leaf.offset) % _WORD_BYTES == 0
    return as_given and whole_words and field.store.itemsize < _WORD_BYTES


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
