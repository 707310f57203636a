"""The index: the small tables that say which rows hold transitions, and in which order.

    header            sizes and settings
    records [rows]    each row's mark, its step's number in the episode, its rewards and discounts
    order   [E, R]    order[e, n % R] is the row of ring e's n-th transition
    starts  [E + 1]   how many transitions the rings before e hold, and where e's oldest is in order
    rings   [E]       each ring's write position, open episode and counters

There are E rings of R rows. A ring is a queue: it loses its transitions in the order in which it
got them. A transition's rank is its place among all that are held: ring after ring, oldest first.
A uniform draw is a random rank, so it is exact however unevenly the rings are filled.

For `ByEpisode`, a second `order` and `starts` follow: a queue of each ring's episodes, which holds
their first rows. The entry of the oldest may be out of date, since that episode is being evicted.

All tables but `rings` lie in one int64 array. A GPU storage mirrors that array in device memory,
so drawing costs no trip over the bus.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.memory.layout import round_up
from rlbuffers.memory.pinning import host_bytes
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.schema import Schema

HEADER = np.dtype(
    [
        ("envs", np.int64),
        ("ring_rows", np.int64),
        ("rows", np.int64),
        ("stack", np.int64),
        ("rewards", np.int64),  # how many a step has
        ("discounts", np.int64),  # 0, 1 or as many
        ("record_words", np.int64),
        ("order_word", np.int64),  # where `order` begins in the array
        ("starts_word", np.int64),
        ("episodes_offset", np.int64),  # words from those two to the episodes'; 0 without them
        ("first_leaf", np.int64),  # of the priority tree
        ("transitions", np.int64),  # how many are held
        ("longest_episode", np.int64),
        ("n_step", np.int64),
        ("gamma", np.float64),
        ("alpha", np.float64),
        ("beta", np.float64),
        ("eps", np.float64),
        ("min_priority", np.float64),
        ("relabel_ratio", np.float64),
        ("fault_address", np.int64),  # where a draw on a GPU reports what it cannot find
        ("fault_site", np.int64),
    ]
)
HEADER_WORDS = round_up(HEADER.itemsize, 16) // 8

# `age` counts the steps since the episode began. More rewards, and then the discounts, follow.
RECORD = np.dtype([("mark", np.int64), ("age", np.int32), ("reward", np.float32)])

# A mark is key << FLAG_BITS | flags. The key is lap * rows + row, where lap counts a ring's wraps,
# and any that `Index.skip_laps` has added.
FLAG_BITS = 4
LIVE = 1  # the row holds a transition whose frames are all there
TERMINATED = 2
TRUNCATED = 4
STAND_IN = 8  # the step terminated with frames that did not slide, so its next_obs is its obs
ENDED = TERMINATED | TRUNCATED

TRANSITIONS, EPISODES = range(2)  # the queues
START = np.dtype([("rank", np.int32), ("oldest", np.int32)])

RING = np.dtype(
    [
        ("head", np.int64),  # rows written so far, and those `skipped`
        ("open_steps", np.int64),  # of the open episode; 0 if there is none
        ("filler", np.int64),  # whether the next step only resets; see `write.outcome`
        ("added", np.int64),
        ("evicted", np.int64),
        ("episodes", np.int64),
        ("breaks", np.int64),
        ("dropped", np.int64),  # steps left out for a bad value
        ("link", np.int64),  # names the last chunk with its steps; 0 after any other write
        ("origin", np.int64),  # this many of the written rows were given up by `clear`
        ("episodes_added", np.int64),  # to their queue, if there is one
        ("episodes_evicted", np.int64),
        ("skipped", np.int64),  # the rows of whole laps, whose keys are not to be given again
        ("restarts", np.int64),  # steps after an episode's end, counted under autoreset=None
        ("filler_like", np.int64),  # those of them that look as if they only reset
    ]
)

# What sampling changes. It lives where batches are made, since graph replays change it too.
SAMPLER_STATE = np.dtype(
    [
        ("seed", np.int64),
        ("drawn", np.int64),  # how many numbers of the random stream are used up
        ("max_priority", np.float64),  # the highest so far, which new transitions get
    ]
)

MAX_ROWS = 2**31 - 1  # `order` and the plans hold rows as int32

_CHUNK = 1 << 17  # rows; this bounds the memory that a walk over all of them takes


def word_of(struct: np.dtype, member: str) -> int:
    """The place of a member in its struct, counted in words of the member's own size."""
    assert struct.fields
    dtype, offset = struct.fields[member][:2]
    return offset // dtype.itemsize


def record_words(floats: int) -> int:
    return (word_of(RECORD, "reward") + floats + 1) // 2


def index_words(envs: int, ring_rows: int, floats: int, queues: int) -> int:
    rows = envs * ring_rows
    return HEADER_WORDS + rows * record_words(floats) + queues * ((rows + 1) // 2 + envs + 1)


def columns_of(records: np.ndarray, rewards: int, discounts: int) -> tuple[np.ndarray, ...]:
    """Views of the marks, ages, rewards and discounts in [rows, record_words] int64."""
    marks = records[:, word_of(RECORD, "mark")]
    ages = records.view(np.int32)[:, word_of(RECORD, "age")]
    floats = records.view(np.float32)[:, word_of(RECORD, "reward") :]
    return marks, ages, floats[:, :rewards], floats[:, rewards : rewards + discounts]


def written_rows(rings: np.ndarray) -> np.ndarray:
    """How many rows each ring has had."""
    return rings["head"] - rings["skipped"]


def filled_rows(rings: np.ndarray) -> np.ndarray:
    """How many rows each ring has had since it was last empty."""
    return written_rows(rings) - rings["origin"]


def names_live(marks: Any, keys: Any) -> Any:
    """Whether each mark is that of a transition with this key. Arrays and tensors both do."""
    return (marks >> FLAG_BITS == keys) & (marks & LIVE != 0)


class Queue(NamedTuple):
    """A queue for each ring: of its transitions, or of its episodes."""

    order: np.ndarray
    starts: np.ndarray
    added: np.ndarray  # its counters in `rings`
    evicted: np.ndarray

    def renew_starts(self) -> None:
        self.starts["rank"][1:] = (self.added - self.evicted).cumsum()
        self.starts["oldest"][:-1] = self.evicted % self.order.shape[1]


class Index:
    """The host's copy of the index. It is the master, unless the GPU writes the steps.

    `words` is the array, and the tables are its views.
    """

    def __init__(self, schema: Schema, envs: int, ring_rows: int, queues: int) -> None:
        self.envs, self.ring_rows, self.rows = envs, ring_rows, envs * ring_rows
        floats = schema.record_floats
        size = index_words(envs, ring_rows, floats, queues)
        self.words = host_bytes(8 * size).numpy().view(np.int64)
        order_word = HEADER_WORDS + self.rows * record_words(floats)
        queue_words = (size - order_word) // queues

        self.header = header = self.words[: HEADER.itemsize // 8].view(HEADER)[0]
        self.records = self.words[HEADER_WORDS:order_word].reshape(self.rows, -1)
        self.marks, self.ages, self.rewards, self.discounts = columns_of(
            self.records, schema.rewards, schema.discounts
        )
        self.rings = np.zeros(envs, RING)
        self.queues = [
            Queue(
                order=words.view(np.int32)[: self.rows].reshape(envs, ring_rows),
                starts=words[-envs - 1 :].view(START),
                added=self.rings[f"{prefix}added"],
                evicted=self.rings[f"{prefix}evicted"],
            )
            for words, prefix in zip(
                self.words[order_word:].reshape(queues, -1), ("", "episodes_"), strict=False
            )
        ]
        self.order, self.starts = self.queues[TRANSITIONS][:2]

        header["envs"], header["ring_rows"], header["rows"] = envs, ring_rows, self.rows
        header["stack"] = schema.stack
        header["rewards"], header["discounts"] = schema.rewards, schema.discounts
        header["record_words"], header["order_word"] = record_words(floats), order_word
        header["starts_word"] = order_word + queue_words - envs - 1
        header["episodes_offset"] = queue_words * (queues - 1)
        header["first_leaf"], header["n_step"] = tree.first_leaf(self.rows), 1

    def __len__(self) -> int:
        return int(self.header["transitions"])

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key names a transition that is still there."""
        return names_live(self.marks[keys % self.rows], keys)

    def key_at(self, env: np.ndarray, age: np.ndarray) -> np.ndarray:
        """The keys of the transitions that are `age` before their rings' newest; else -1."""
        ring, ranks = env % self.envs, self.starts["rank"]
        size = ranks[ring + 1] - ranks[ring]
        place = (size - 1 - age + self.starts["oldest"][ring]) % self.ring_rows
        keys = self.marks[self.order[ring, place]] >> FLAG_BITS
        return np.where((env == ring) & (age >= 0) & (age < size), keys, -1)

    def clear(self) -> None:
        """Evicts every transition. An open episode keeps the frames of its next obs."""
        for rows in self.live_rows():
            self.marks[rows] &= ~LIVE
        rings = self.rings
        rings["origin"] = written_rows(rings) - self.header["stack"] * (rings["open_steps"] > 0)
        for queue in self.queues:
            queue.evicted[:] = queue.added
            queue.renew_starts()
        self.header["transitions"] = 0

    def skip_laps(self, earlier_heads: np.ndarray) -> None:
        """Moves each ring's head on by whole laps, so that the keys to come are new.

        They will be above those in its rows, and above those given out up to `earlier_heads`.
        """
        rings, ring_rows = self.rings, self.ring_rows
        place = (rings["head"] - 1) % ring_rows
        newest_keys = self.marks[np.arange(self.envs) * ring_rows + place] >> FLAG_BITS
        past_newest = (newest_keys // self.rows * ring_rows + place + 1) * (rings["head"] > 0)
        missing = (np.maximum(past_newest, earlier_heads) - rings["head"]).clip(0)
        stride = ring_rows * self.header["stack"]  # the head also points into `newest_rows`
        skipped = -(-missing // stride) * stride
        rings["skipped"] += skipped
        rings["head"] += skipped

    def live_rows(self) -> Iterator[np.ndarray]:
        """The rows of all transitions, by rank, a chunk at a time."""
        for env, offset in walk(np.diff(self.starts["rank"]), _CHUNK):
            places = self.starts["oldest"][env] + offset
            places[places >= self.ring_rows] -= self.ring_rows
            yield self.order.take(env * self.ring_rows + places).astype(np.int64)

    def used_rows(self) -> int:
        """How many rows have been written at least once."""
        return int(np.minimum(written_rows(self.rings), self.ring_rows).sum())

    def used_places(self, chunk: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of those rows: its ring, and its place in it. They come `chunk` at a time."""
        return walk(np.minimum(written_rows(self.rings), self.ring_rows), chunk)

    def keys(self) -> np.ndarray:
        """The keys of all transitions, by rank."""
        keys = [self.marks[rows] >> FLAG_BITS for rows in self.live_rows()]
        return np.concatenate(keys) if keys else np.zeros(0, np.int64)

    def episode_keys(self) -> list[np.ndarray]:
        """`keys`, split wherever an episode or a ring ends."""
        keys = self.keys()
        rows = keys % self.rows
        is_last = (self.marks[rows[:-1]] & ENDED != 0) | (np.diff(rows // self.ring_rows) != 0)
        return np.split(keys, np.flatnonzero(is_last) + 1) if len(keys) else []


def walk(counts: np.ndarray, chunk: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs (e, i) with i < counts[e], in order, as two arrays of at most `chunk` entries."""
    ends = counts.cumsum(dtype=np.int64)
    firsts = ends - counts
    for first in range(0, ends[-1], chunk):
        end = min(first + chunk, ends[-1])
        envs = np.arange(ends.searchsorted(first, "right"), ends.searchsorted(end) + 1)
        env = envs.repeat(np.minimum(ends[envs], end) - np.maximum(firsts[envs], first))
        yield env, np.arange(first, end) - firsts[env]


def count_windows(
    to_next: int,
    to_newest: int,
    later: int,
    newest_final: int,
    stack: int,
    length: int,
    across_episodes: int,
    final_step: int,
) -> tuple[int, int]:
    """How many windows start in an episode, worked out from the queue of its ring's episodes.

    Flags are 0 or 1. It has no branch and no global, so Numba and Triton can both compile it.

    to_next, to_newest: rows from the episode's first to the next one's, and to the ring's newest.
    later: how many episodes follow in the ring.
    newest_final: with `final_step`, the observation after the ring's newest step has a slot.

    Returns the episode's steps, and how many slots from its first start a window of `length`
    without padding. That may be more than its steps, or negative.
    """
    steps = (later > 0) * (to_next - stack) + (later == 0) * (to_newest + 1)
    own = steps + final_step * ((later == 0) * (newest_final - 1) + 1)
    in_ring = to_newest + 1 - stack * later + final_step * (later + newest_final)
    return steps, own + across_episodes * (in_ring - own) - length + 1
