"""What the judging kernel is compiled for: the types of one call's arguments, and where they go."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from rlbuffers.memory.field import type_name
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.write.outcome import BAD_VALUE, NO_FAULT
from rlbuffers.replay.write.step import NUMBER, Argument, Arguments

ABSENT = -1  # in the place of an argument's number, or of its slot

_WARP_ELEMENTS = 256
_WARP = 32
_MOST_WARPS = 4
_WORD_BYTES = 4


class Array(NamedTuple):
    """How the kernel reads one `Argument`."""

    slot: int = ABSENT  # its place among the addresses of a launch
    fault: int = NO_FAULT  # of a bad value in it
    given: str = "bool"  # its type
    stored: str = "bool"
    elements: int = 1  # for each environment
    clamps: bool = False
    finite: bool = False
    unsigned: bool = False  # nothing below 0
    fraction: bool = False  # nothing above 1


class RowPart(NamedTuple):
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
    columns: int = 0  # of a tile


class Options(NamedTuple):
    """All else that the kernel is compiled for. It begins with the `Numbers` of the call."""

    positions: int
    has_final: int
    mask: int
    priority: int
    discount: int
    reward: int
    truncated: int
    terminated: int
    tile: int  # rings in a program
    warps: int
    stack: int
    rewards: int
    discounts: int
    has_final_obs: bool
    resets_within: bool
    next_step: bool
    counts_restarts: bool
    final_required: bool
    reports_bad_steps: bool


class Constants(NamedTuple):
    options: Options
    arrays: tuple[Array, ...]  # by the arguments' numbers
    parts: tuple[RowPart, ...]


def constants_for(
    settings: Settings,
    arguments: Arguments,
    dtypes: Mapping[int, torch.dtype],
    resets_within: bool,
    aligned: bool,
) -> Constants:
    """`dtypes` has the given arguments by number, in the order of their addresses.

    `aligned` is whether all begin at a multiple of four bytes.
    """
    schema = settings.schema
    arrays = [Array()] * len(arguments.all)
    for slot, (number, dtype) in enumerate(dtypes.items()):
        arrays[number] = _array(arguments.all[number], slot, dtype)

    def if_given(number: int) -> int:
        return number if number in dtypes else ABSENT

    stands_in = resets_within and settings.missing_final == "drop"
    parts = []
    for leaf, new in zip(schema.all_leaves, arguments.next_obs + arguments.rest, strict=True):
        obs = final = ABSENT
        if leaf.number < len(arguments.obs):
            obs = arguments.obs[leaf.number].number
            final = if_given(arguments.final_obs[leaf.number].number)
        used = {new.number, obs, final} - {ABSENT}
        width = leaf.field.store.itemsize
        if aligned and _moves_as_words(leaf, [dtypes[number] for number in used]):
            width, words = _WORD_BYTES, leaf.field.stack * leaf.frame_bytes // _WORD_BYTES
            for number in used:
                arrays[number] = Array(arrays[number].slot, NO_FAULT, "int32", "int32", words)
        part = RowPart(
            number=leaf.number,
            new=new.number,
            obs=obs,
            final=final,
            stand_in=obs if stands_in else ABSENT,
            offset=leaf.offset // width,
            row_elements=schema.row_bytes // width,
            frame_elements=leaf.frame_bytes // width,
            run_elements=leaf.inner * leaf.field.store.itemsize // width,
            stack=leaf.field.stack,
        )
        parts += [part] if leaf.frame_bytes else []

    widest = _power_of_two(max((part.frame_elements for part in parts), default=1))
    warps = min(max(widest // _WARP_ELEMENTS, 1), _MOST_WARPS)
    options = Options(
        **{name: if_given(number) for name, number in NUMBER._asdict().items()},
        tile=min(max(_WARP_ELEMENTS // widest, 1), _WARP),
        warps=warps,
        stack=schema.stack,
        rewards=schema.rewards,
        discounts=schema.discounts,
        has_final_obs=arguments.final_obs[0].number in dtypes,
        resets_within=resets_within,
        next_step=settings.autoreset == "next_step",
        counts_restarts=settings.autoreset is None,
        final_required=settings.missing_final == "raise",
        reports_bad_steps=settings.on_bad_step == "raise",
    )
    tiled = [
        part._replace(columns=min(_power_of_two(part.frame_elements), warps * _WARP_ELEMENTS))
        for part in parts
    ]
    return Constants(options, tuple(arrays), tuple(tiled))


def _array(argument: Argument, slot: int, dtype: torch.dtype) -> Array:
    number, _, field = argument
    if number in (NUMBER.positions, NUMBER.has_final):  # they are not stored, so any value will do
        return Array(slot, NO_FAULT, type_name(dtype), type_name(dtype))
    unsigned = number in (NUMBER.discount, NUMBER.priority)
    finite = field.finite or unsigned or number == NUMBER.reward
    return Array(
        slot=slot,
        fault=BAD_VALUE + number,
        given=type_name(dtype),
        stored=type_name(field.store),
        elements=math.prod(field.shape),
        clamps=field.overflow == "clamp",
        finite=finite and field.store.is_floating_point,
        unsigned=unsigned,
        fraction=number == NUMBER.discount,
    )


def _moves_as_words(leaf: Leaf, dtypes: list[torch.dtype]) -> bool:
    """Whether its values, such as the bytes of an image, need no look and can go four at a time."""
    field = leaf.field
    as_given = all(dtype == field.store for dtype in dtypes) and not field.finite
    whole_words = math.gcd(leaf.inner * field.store.itemsize, leaf.offset) % _WORD_BYTES == 0
    return as_given and whole_words and field.store.itemsize < _WORD_BYTES


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
