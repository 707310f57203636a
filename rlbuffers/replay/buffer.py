"""`ReplayBuffer`: the public calls. Each checks its arguments, and hands the work on."""

import copy
import multiprocessing.context
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.files import MemoryFile, replace
from rlbuffers.memory.free import require_free
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.ops import faults
from rlbuffers.replay import by_key, hindsight, snapshot
from rlbuffers.replay.adding.step import final_name, resets_within_a_step
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.guard import CHANGES, DRAWS, LOOKS, SAVES, Change, Guard, guarded
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.draw import GIVEN, NO_RELABEL, Draw
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.samplers import (
    Prioritized,
    Sampler,
    formula_of,
    note_beta,
    set_beta,
    watch_beta,
)
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.storage import open_storage
from rlbuffers.replay.storage.base import changes_on_host

if TYPE_CHECKING:
    from rlbuffers.replay.adding.bulk import Trajectory
    from rlbuffers.replay.merging import Adaptation

PathLike = str | os.PathLike[str]

_ALWAYS_FITS = 1 << 28  # bytes of a batch; asking how much is free takes longer than a sample
_COUNTERS = ("added", "evicted", "episodes", "breaks")


class ReplayBuffer:
    """Transitions in one byte arena, each frame stored once, drawn as views of one block.

    capacity: rows, over all environments. An episode of T steps takes T + stack rows.
    fields: "obs", "action", optionally "reward", and any extras; each a `Field` or a nest of them.
    num_envs: None for one environment, whose `add` takes no leading axis.
    n_step, gamma: returns are worked out at sample time, so both can be set later.
    autoreset: None if `add` gets true transitions, else Gymnasium's "next_step" or "same_step".
    missing_final: "raise", or "drop" for a same-step environment that gives no final observation.
    on_bad_step: "raise", or "drop" to leave out an environment's step that has a bad value.
    writer: "host", or "device" for an `add` that takes CUDA tensors without waiting for them.
    sampler: None for uniform draws with replacement, `Prioritized` or `LossAdjusted`.
    relabel: a `Hindsight`.
    device: where batches arrive; by default CUDA where there is one.
    storage: "pinned", "device", "host" or "disk"; "auto" is pinned for CUDA, else host.
    directory: where "disk" keeps its scratch file.
    seed: by default drawn from torch's generator.
    """

    _autoreset_is_a_guess = False  # `for_env` met a vector environment that declares no mode

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, Nest],
        *,
        num_envs: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        autoreset: str | None = None,
        missing_final: str = "raise",
        on_bad_step: str = "raise",
        writer: str = "host",
        sampler: Sampler | None = None,
        relabel: Hindsight | None = None,
        device: Any = None,
        storage: str = "auto",
        directory: PathLike | None = None,
        seed: int | None = None,
    ) -> None:
        from rlbuffers.replay.adding.writer import Writer  # loads Numba

        self._settings = settings = Settings(
            Schema(fields),
            capacity,
            num_envs,
            n_step,
            gamma,
            autoreset,
            sampler,
            relabel,
            missing_final,
            on_bad_step,
        )
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = whole_number(seed, "seed")
        self._spec = settings.spec(resolve_device(device), writer)
        with torch.inference_mode(False):
            self._storage = open_storage(storage, self._spec, directory)
        self._writer = Writer(settings, self._storage, defers=writer == "device")
        self._add = self._storage.own_writer(settings) or self._writer.add
        # Where the errors of earlier calls arrive; None if each call raises its own.
        self._faults_on = self._storage.state.device if writer == "device" else None
        self._full_window_row = -1  # where a sequence without padding was last found
        self._storage_name, self._directory = self._storage.name, self._storage.directory
        self._slots_that_fit = _ALWAYS_FITS // settings.schema.step_bytes
        self._guard = Guard(self._storage)

        self._storage.seed(seed)
        self.n_step, self.gamma = settings.n_step, settings.gamma
        if sampler:
            for name, value in formula_of(sampler)._asdict().items():
                self._set(name, value)
            watch_beta(sampler, self._set_beta)
        if relabel:
            self._set("relabel_ratio", relabel.ratio)
        self._storage.wait()
        settings.warn_of_short_rings()

    # Adding

    @guarded(CHANGES)
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        info: Any = None,
        env_ids: Any = None,
        final_obs: Any = None,
        mask: Any = None,
        **extras: Any,
    ) -> None:
        """Copies in one step of every environment, or of those in `env_ids`.

        info: has the final observations, under same-step autoreset.
        final_obs: the same as an argument, [N, ...]. It is read only where an episode ended.
        mask: [N] bool, the environments that stepped. The others' entries are not looked at.

        A call that raises for its own arguments changes nothing.
        """
        step = (obs, action, reward, next_obs, terminated, truncated, extras)
        if final_obs is not None and self.autoreset == "next_step":
            raise resets_within_a_step("final_obs")
        if self._autoreset_is_a_guess and (name := final_name(info)):
            raise resets_within_a_step(f'info["{name}"]')
        if self._faults_on is None:
            return self._add(step, info, env_ids, final_obs, mask)
        try:
            faults.poll(self._faults_on)
        finally:  # an earlier call's error costs this one nothing
            self._add(step, info, env_ids, final_obs, mask)

    @guarded(CHANGES)
    def end_episodes(self, env_ids: Any = None) -> None:
        """For a caller that has reset its environments: closes their open episodes as truncated."""
        envs = self._writer.checked_envs(env_ids)
        self._guard.carry_out(Change(lambda: self._writer.end_episodes(envs), writes_steps=True))

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env: int | None = None,
        **extras: Any,
    ) -> None:
        """Adds one whole episode: the arguments of `add`, each [T, ...], as true transitions.

        `terminated` and `truncated` may also be single flags, for the last step. An episode that
        has not ended is closed as truncated, and so is the ring's open one. It goes to the ring of
        `env`, by default the one with the most room. A refused call changes nothing.
        If `next_obs` is None, `obs` has T + 1 entries.
        """
        from rlbuffers.replay.adding import bulk, columns  # loads Numba

        schema = self._settings.schema
        data = columns.by_name(obs, action, reward, next_obs, terminated, truncated, extras)
        arrays = columns.as_columns(data, self.fields, final_obs_follows=next_obs is None)
        steps = columns.Columns(schema, arrays, final_obs_follows=next_obs is None)
        self._add_to_one_ring(bulk.Trajectory(schema, steps), env)

    def add_from(self, source: "ReplayBuffer | PathLike") -> int:
        """Adds the episodes of another buffer, or of a snapshot. Returns how many steps are held.

        The fields need the same names and shapes; capacity, rings and storage may differ. Episodes
        go, oldest first, to the ring with the most room, and evict as `add` does. An open one is
        closed, and one longer than a ring is cut into truncated pieces. Priorities carry over
        between equal samplers.
        """
        from rlbuffers.replay import merging  # loads Numba

        if isinstance(source, str | os.PathLike):
            source = ReplayBuffer.load(source, **beside(self), relabel=False)
        if not isinstance(source, ReplayBuffer):
            raise ValueError(f"add_from takes a ReplayBuffer or a path, not {type(source)}.")
        return add_steps(self, source, merging.Adaptation())

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """Draws n-step transitions, with replacement. It never waits for the GPU."""
        batch, relabel = self._sample(batch_size), self._settings.relabel
        return hindsight.relabel(batch, relabel) if relabel else batch

    @guarded(DRAWS)
    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        across_episodes: bool = False,
        full: bool = False,
        final_step: bool = False,
    ) -> Batch:
        """Draws runs of single steps, [B, T, ...], with `mask`, `is_first` and `is_last`.

        A run stops at its episode's end or the newest step, and the rest is zeros.
        across_episodes: runs on past an episode's end.
        full: draws only runs without padding.
        final_step: gives each final observation a slot of its own, with a zero action.
        """
        from rlbuffers.replay.sampling.plan_cpu import find_full_window  # loads Numba

        length = whole_number(length, "length", 1)
        if length > (ring_rows := self._spec.ring_rows):
            raise ValueError(f"length is {length}, but a ring has only {ring_rows} rows.")
        if self.relabel:
            raise ValueError("Hindsight relabels single transitions, so it cannot draw sequences.")
        batch_shape = (self._drawable(batch_size, length), length)
        options = map(bool, (across_episodes, full, final_step))
        draw = Draw(self._spec.draw.source, NO_RELABEL, True, *options)
        if not full or self._storage.writes_on_gpu:
            return self._drawn(draw, batch_shape, len(self._storage.index) > 0)
        index = self._storage.index.words
        self._full_window_row = find_full_window(index, length, draw, self._full_window_row)
        return self._drawn(draw, batch_shape, self._full_window_row >= 0)

    @guarded(CHANGES)
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Sets priorities from errors. A key of -1, or of an overwritten row, is ignored."""
        if self._settings.sampler is None:
            raise ValueError("This buffer draws uniformly. Give it sampler=Prioritized() first.")
        storage, (keys, errors) = self._storage, by_key.keys_and_errors(keys, errors)
        if keys.numel() <= storage.sets_priorities_at_once:
            storage.set_priorities(keys, errors)
        else:
            self._guard.carry_out(Change(lambda: storage.set_priorities(keys, errors)))

    @guarded(LOOKS)
    def keys(self) -> Tensor:
        """The keys of all transitions: ring after ring, each oldest first."""
        self._storage.fetch_index()
        return torch.from_numpy(self._storage.index.keys()).to(self.device)

    @guarded(DRAWS)
    def get(self, keys: Any) -> Batch:
        """The n-step transitions with these keys, as they were added, each with weight 1."""
        held = by_key.held_keys(self._storage, keys)
        return self._storage.batch(Draw(GIVEN), (len(held),), held)

    @guarded(CHANGES)
    def update(self, keys: Any, /, **extras: Any) -> None:
        """Rewrites extras. A key of -1, or of an overwritten row, is ignored."""
        keys = by_key.as_keys(keys)
        if values := by_key.new_extras(self._settings.schema, keys, extras):
            self._guard.carry_out(Change(lambda: self._storage.rewrite(keys.view(-1), values)))

    @guarded(LOOKS, "len")
    def __len__(self) -> int:
        """The transitions that can be drawn now."""
        return self._storage.size()

    @guarded(LOOKS)
    def stats(self) -> dict[str, int]:
        """`size`, the counters, and whether every ring is `full`."""
        rings = self._storage.rings()
        counts = {name: int(rings[name].sum()) for name in _COUNTERS}
        if self.on_bad_step == "drop" or self.writer == "device":
            counts["dropped"] = int(rings["dropped"].sum())
        if self._storage.writes_on_gpu:  # `add` cannot know
            self._writer.warn_of_breaks(counts["breaks"], counts["added"])
            self._writer.warn_of_drops(rings, ' With on_bad_step="raise", the cause is named.')
        full = bool(rings["head"].min() >= self._spec.ring_rows)
        return {"size": counts["added"] - counts["evicted"], **counts, "full": full}

    # Other ways to make one

    @classmethod
    def for_env(
        cls,
        env: Any,
        capacity: int,
        *,
        store: Mapping[str, Any] | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        extras: Mapping[str, Nest] | None = None,
        overflow: str = "raise",
        compress: bool | Mapping[Any, Any] = False,
        finite: bool | None = False,
        **options: Any,
    ) -> Self:
        """A buffer with the spaces, `num_envs` and `autoreset` of a Gymnasium Env or VectorEnv.

        float64 spaces become float32. `store` maps "obs", "action" or a part of them to a narrower
        type. `frame_stack` says how many frames the environment's observations already hold: a
        number for every leaf, or a mapping for some. `compress` is True for the uint8 leaves of the
        observation, or such a mapping. `finite` is for obs and action. Other options go to the
        constructor.
        """
        from rlbuffers.envs import spaces  # loads Gymnasium

        # Our Hydra config has null for these, where the trainer is to choose.
        finite = False if finite is None else finite
        for name in ("writer", "on_bad_step", "missing_final"):
            if name in options and options[name] is None:
                del options[name]
        read = spaces.read_env(
            env, extras, store, frame_stack, stack_axis, overflow, compress, finite
        )
        buffer = cls(capacity, **read | options)
        buffer._autoreset_is_a_guess = "autoreset" not in options and spaces.guesses_autoreset(env)
        buffer._settings.warn_of_long_episodes(spaces.longest_episode(env))
        return buffer

    @classmethod
    def from_transitions(
        cls,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Mapping[str, Any] | None = None,
        fields: Mapping[str, Nest] | None = None,
        capacity: int | None = None,
        **options: Any,
    ) -> Self:
        """A buffer of one environment that holds these transitions, each argument [N, ...].

        They are in time order: a transition continues an episode where its obs is the next_obs
        before it. `fields` replaces any of those read from the arrays, in which float64 becomes
        float32. The capacity is by default just enough. Other options go to the constructor.

        If `next_obs` is None, it is the following obs. A terminated step then has its own obs as
        a stand-in. A truncated one, like the last, is left out, and truncates the step before it.
        """
        from rlbuffers.replay.adding import bulk, columns  # loads Numba

        data = columns.by_name(obs, action, reward, next_obs, terminated, truncated, extras or {})
        arrays = columns.as_columns(data, known := dict(fields or {}))
        fields = columns.fields_of(arrays, known)
        schema = Schema(fields)
        trajectory = bulk.Trajectory(schema, columns.Columns(schema, arrays))
        if capacity is None:
            capacity = trajectory.rows * (options.get("num_envs") or 1)
        buffer = cls(capacity, fields, **options)
        buffer._add_to_one_ring(trajectory, 0)
        return buffer

    # Saving and closing

    @guarded(SAVES)
    def save(self, path: PathLike) -> None:
        """Writes everything to one file, which appears whole or not at all."""
        replace(path, lambda file: snapshot.write(file, self._settings, self._storage))

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: Any = None,
        storage: str = "auto",
        *,
        relabel: Hindsight | Literal[False] | None = None,
        directory: PathLike | None = None,
        writer: str = "host",
    ) -> Self:
        """Opens a saved buffer on any device and storage. A damaged file raises `ValueError`.

        No code is run from the file, so a buffer that had a `Hindsight` needs it passed again,
        or `relabel=False` to do without.
        """
        return cls._load(snapshot.Reader.open(path), device, storage, relabel, directory, writer)

    @guarded(CHANGES)
    def restore(self, path: PathLike) -> None:
        """Takes the contents of a saved buffer that is built like this one, in place.

        Captured graphs stay valid. The file is checked whole before anything is changed.
        """
        self._restore(snapshot.Reader.open(path))

    @guarded(SAVES)
    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of everything: the bytes of `save`, as a tensor."""
        return {"snapshot": torch.from_numpy(snapshot.as_array(self._settings, self._storage))}

    @guarded(CHANGES)
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """As `restore`, from a `state_dict`."""
        self._restore(_snapshot_in(state))

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            raise RuntimeError(
                "A process that is being started would get only a stale copy of this buffer. Use "
                "it in the process that adds to it; for a DataLoader, set num_workers=0."
            )
        data = self.state_dict()["snapshot"].numpy()
        arguments = (data, str(self.device), self.storage, self.relabel)
        if self.directory or self.writer != "host":
            return type(self)._unpickle, (*arguments, self.directory, self.writer)
        return type(self)._unpickle, arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        unpickle, (data, *rest) = self.__reduce__()
        return unpickle(data, *copy.deepcopy(rest, memo))

    @classmethod
    def _unpickle(
        cls,
        data: np.ndarray,
        device: str,
        storage: str,
        relabel: Any,
        directory: Any = None,
        writer: str = "host",
    ) -> Self:
        # Pickles name this method and these arguments, so both must stay.
        wanted: torch.device | None = torch.device(device)
        if wanted and wanted.type == "cuda" and wanted.index >= torch.cuda.device_count():
            wanted, storage = None, storage if directory else "auto"
        reader = snapshot.Reader(MemoryFile(data), "The pickle")
        return cls._load(reader, wanted, storage, relabel, directory, writer)

    def close(self) -> None:
        """Gives the memory back once the GPU is done with it. Replay no graph of it afterwards."""
        self._guard.close()
        if self._guard.storage is None:
            for name in ("_add", "_writer", "_storage"):
                vars(self).pop(name, None)

    # Settings

    @property
    def n_step(self) -> int:
        return self._settings.n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._set("n_step", self._settings.checked_n_step(value))

    @property
    def gamma(self) -> float:
        return self._settings.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._set("gamma", self._settings.checked_gamma(value))

    @property
    def nbytes(self) -> int:
        """The size of the arena, the index, the priorities and the pages of compressed frames."""
        spec, storage = self._spec, self._guard.storage
        pages = storage.packer.nbytes if storage and storage.packer else 0
        return spec.arena_bytes + spec.index_bytes + spec.tree_bytes + pages

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def fields(self) -> dict[str, Nest]:
        return self._settings.schema.fields

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    @property
    def autoreset(self) -> str | None:
        return self._settings.autoreset

    @property
    def missing_final(self) -> str:
        return self._settings.missing_final

    @property
    def on_bad_step(self) -> str:
        return self._settings.on_bad_step

    @property
    def writer(self) -> str:
        return self._spec.writer

    @property
    def sampler(self) -> Any:
        return self._settings.sampler

    @property
    def relabel(self) -> Hindsight | None:
        return self._settings.relabel

    @property
    def device(self) -> torch.device:
        return self._spec.device

    @property
    def storage(self) -> str:
        """The storage in use: "pinned", "device", "host" or "disk"."""
        return self._storage_name

    @property
    def directory(self) -> str | None:
        return self._directory

    def __repr__(self) -> str:
        storage = self._guard.storage
        held = f"{storage.size():,} transitions" if storage else "closed"
        return f"ReplayBuffer({held}, {self.capacity:,} rows, {self.storage} -> {self.device})"

    @guarded(CHANGES, "setattr")
    def _set(self, name: str, value: float) -> None:
        self._guard.carry_out(Change(lambda: self._assign(name, value), whole_meanwhile=True))

    def _assign(self, name: str, value: float) -> None:
        self._storage.set(name, value)
        if name == "beta":
            note_beta(self.sampler, value)
        elif name in ("n_step", "gamma"):
            setattr(self._settings, name, value)

    def _set_beta(self, beta: float) -> None:
        if self._guard.storage is not None:
            self._set("beta", beta)

    @guarded(DRAWS, "sample")
    def _sample(self, batch_size: int) -> Batch:
        shape, held = (self._drawable(batch_size),), self._storage.index.header["transitions"]
        return self._drawn(self._spec.draw, shape, held)

    def _drawn(self, draw: Draw, batch_shape: tuple[int, ...], possible: bool) -> Batch:
        """`possible` is whether the host knows of something to draw."""
        if self._faults_on is not None:
            faults.poll(self._faults_on)
        if possible:
            return self._storage.batch(draw, batch_shape)
        if self._faults_on is not None:
            return self._storage.empty_batch(draw, batch_shape)
        if not len(self._storage.index):
            raise ValueError("The buffer holds no transition yet. Call add() before sampling.")
        raise ValueError(
            f"full=True needs a run of {batch_shape[1]} steps, and the buffer holds none. Add "
            f"more, shorten the length, or pass across_episodes=True."
        )

    def _drawable(self, batch_size: Any, length: int = 1) -> int:
        batch_size = whole_number(batch_size, "batch_size", 1)
        if (slots := batch_size * length) > self._slots_that_fit:
            nbytes = slots * self._settings.schema.step_bytes
            require_free(nbytes, self.device, f"A batch of {slots:,} steps", "Draw fewer at once.")
            self._slots_that_fit = slots
        return batch_size

    @guarded(CHANGES, "add_episode")
    def _add_to_one_ring(self, trajectory: "Trajectory", env: int | None) -> None:
        self._storage.fetch_index()
        pieces = self._writer.ring_for(trajectory, env)
        if self.n_step > 1:
            self._writer.warn_of_breaks(trajectory.breaks, trajectory.steps)
        self._guard.carry_out(Change(self._writer.adder(trajectory, pieces), writes_steps=True))

    @guarded(CHANGES, "add_from")
    def _merge(self, source: Any, adaptation: "Adaptation") -> int:
        from rlbuffers.replay.merging import Merge  # loads Numba

        merge = Merge(self._settings, self._storage, self._writer, source, adaptation)
        self._guard.carry_out(Change(merge.make, writes_steps=True))
        return merge.held()

    @guarded(SAVES, "add_from")
    def _merge_into(self, target: "ReplayBuffer", adaptation: "Adaptation") -> int:
        from rlbuffers.replay.merging import Contents  # loads Numba

        return target._merge(Contents(self._settings, self._storage), adaptation)

    @classmethod
    def _load(
        cls,
        reader: snapshot.Reader,
        device: Any,
        storage: str,
        relabel: Any,
        directory: Any,
        writer: str,
    ) -> Self:
        if reader.header.relabel and relabel is None:
            raise ValueError(
                f"{reader.source} was saved with a Hindsight ({reader.header.relabel}), whose "
                f"functions are not stored. Pass it again: "
                f"load(..., relabel=Hindsight(reward_fn, ...))."
            )
        saved = reader.header.settings
        buffer = cls(
            saved.capacity,
            saved.schema.fields,
            num_envs=saved.num_envs,
            n_step=saved.n_step,
            gamma=saved.gamma,
            autoreset=saved.autoreset,
            missing_final=saved.missing_final,
            on_bad_step=saved.on_bad_step,
            writer=writer,
            sampler=saved.sampler,
            relabel=relabel or None,
            device=device,
            storage=storage,
            directory=directory,
            seed=0,
        )
        reader.read_into(buffer._storage)
        return buffer

    def _restore(self, reader: snapshot.Reader) -> None:
        reader.verify_for(self._settings)
        saved = reader.header.settings
        values = {"n_step": self._settings.checked_n_step(saved.n_step), "gamma": saved.gamma}
        if isinstance(saved.sampler, Prioritized):
            values["beta"] = saved.sampler.beta
        changes_on_host()

        def take_contents() -> None:
            for name, value in values.items():
                self._assign(name, value)
            reader.read_into(self._storage)
            if "beta" in values:
                set_beta(self.sampler, values["beta"], knows=self._set_beta)

        self._guard.carry_out(Change(take_contents, replaces_all=True, writes_steps=True))


def add_steps(buffer: ReplayBuffer, source: Any, adaptation: "Adaptation") -> int:
    """`add_from` for a buffer, or for a dict with the arguments of `from_transitions`."""
    if source is buffer:
        raise ValueError("A buffer cannot add from itself. Pass copy.deepcopy(buffer).")
    if not isinstance(source, ReplayBuffer):
        return buffer._merge(source, adaptation)
    first, second = sorted((buffer, source), key=id)
    for each in (first, second):
        len(each)  # raises in a fork, where the lock may never be free
    with first._guard.lock, second._guard.lock:  # in one order, so that two threads cannot jam
        return source._merge_into(buffer, adaptation)


def episode_batches(buffer: ReplayBuffer) -> Iterator[Batch]:
    """Each episode as single steps: ring after ring, oldest first. Do not add meanwhile."""
    buffer.stats()  # raises if the buffer is closed, or belongs to another process
    buffer._storage.fetch_index()
    for keys in buffer._storage.index.episode_keys():
        with buffer._guard.lock:  # no other thread may draw while n_step is changed
            n_step, buffer.n_step = buffer.n_step, 1
            try:
                batch = buffer.get(keys)
            finally:
                buffer.n_step = n_step
        yield batch


def beside(buffer: ReplayBuffer) -> dict[str, Any]:
    """Where to make a passing buffer that may be as large as this one."""
    storage = "disk" if buffer.directory else "host"
    return {"device": "cpu", "storage": storage, "directory": buffer.directory}


def settings_of(buffer: ReplayBuffer) -> Settings:
    return buffer._settings


def saved_settings(state: Mapping[str, Any]) -> Settings:
    """Those of the buffer that gave this `state_dict`."""
    return _snapshot_in(state).header.settings


def _snapshot_in(state: Mapping[str, Any]) -> snapshot.Reader:
    data = state.get("snapshot") if isinstance(state, Mapping) else None
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.dim() != 1:
        raise ValueError('This is no state_dict of a buffer: it has no uint8 "snapshot".')
    return snapshot.Reader(MemoryFile(data.contiguous().numpy(force=True)), "The state_dict")


# Pickles name the class by its public path, which outlasts this module's.
ReplayBuffer.__module__ = "rlbuffers"
