"""`ReplayBuffer`: the public calls. Each checks its arguments, and hands the work on."""

import copy
import functools
import multiprocessing.context
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.files import MemoryFile, replace
from rlbuffers.memory.graph_safety import reads_count_of
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.ops import faults
from rlbuffers.replay import by_key, drawing, hindsight, snapshot, walks
from rlbuffers.replay.adding.by_agent import ByAgent
from rlbuffers.replay.adding.journal import journal_steps
from rlbuffers.replay.adding.step import optional, refuse_finals
from rlbuffers.replay.attributes import Attributes
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.chunks.format import Chunk
from rlbuffers.replay.guard import CHANGES, DRAWS, LOOKS, SAVES, Change, Guard, guarded
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.draw import GIVEN, Draw
from rlbuffers.replay.layout.index import filled_rows
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.samplers import (
    AnySampler,
    Prioritized,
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

_COUNTERS = ("added", "evicted", "episodes", "breaks")


class ReplayBuffer(Attributes):
    """Transitions in one byte arena, each frame stored once, drawn as views of one block.

    capacity: rows, over all environments. An episode of T steps takes T + stack rows.
    fields: "obs", "action" and any extras, each a `Field` or a nest of them; optionally "reward",
        and "discount" for the environment's own.
    num_envs: None for one environment, whose `add` takes no leading axis.
    n_step, gamma: returns are worked out at sample time, so both can be set later.
    autoreset: None if `add` gets true transitions, else Gymnasium's "next_step" or "same_step".
    missing_final: "raise", or "drop" for a same-step environment that gives no final observation.
    on_bad_step: "raise", or "drop" to leave out an environment's step that has a bad value.
    writer: "host", or "device" for an `add` that takes CUDA tensors without waiting for them.
    agents: their names, for an `add` that takes dicts by agent.
    sampler: None for uniform draws with replacement, `Prioritized`, `LossAdjusted`, `ByEpisode`,
        or any object whose `pick(buffer, count)` returns keys, and their weights or None.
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
        agents: Sequence[str | int] | None = None,
        sampler: AnySampler | None = None,
        relabel: Hindsight | None = None,
        device: Any = None,
        storage: str = "auto",
        directory: PathLike | None = None,
        seed: int | None = None,
    ) -> None:
        from rlbuffers.replay.adding.writer import Writer  # loads Numba
        from rlbuffers.replay.chunks.extender import Extender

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
            agents,
        )
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = whole_number(seed, "seed")
        self._spec = settings.spec(resolve_device(device), writer)
        with torch.inference_mode(False):
            self._storage = open_storage(storage, self._spec, directory)
        self._writer = Writer(settings, self._storage, defers=writer == "device")
        self._add = self._storage.own_writer(settings) or self._writer.add
        if settings.agents:
            self._add = ByAgent(settings.agents, settings.schema, self._add)
        self._extender = Extender(settings, self._storage, journal_steps(self._spec))
        self._drawer = drawing.Drawer(self._storage)
        # Where the errors of earlier calls arrive; None if each call raises its own.
        self._faults_on = self._storage.state.device if writer == "device" else None
        self._storage_name, self._directory = self._storage.name, self._storage.directory
        self._guard = Guard(self._storage)

        self._storage.seed(seed)
        self.n_step, self.gamma = settings.n_step, settings.gamma
        if settings.priorities is not None:
            for name, value in formula_of(settings.priorities)._asdict().items():
                self._set(name, value)
            watch_beta(settings.priorities, self._set_beta)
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
        discount: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Copies in one step of every environment, or of those in `env_ids`.

        info: has the final observations, where the environments reset within a step.
        final_obs: the same as an argument, [N, ...]. It is read only where an episode ended.
        mask: [N] flags, the environments that stepped. The others' entries are not looked at.
        discount: the environment's own factor, from 0 to 1, if there is a field for it; else 1.
        priority: as `priorities` gives them; by default the highest so far.

        A call that raises for its own arguments changes nothing.
        """
        if discount is not None or priority is not None:
            extras |= self._optional(discount, priority)
        step = (obs, action, reward, next_obs, terminated, truncated, extras)
        if (final_obs is not None or self._autoreset_is_a_guess) and self.autoreset == "next_step":
            refuse_finals(final_obs, info, self._autoreset_is_a_guess)
        if self._faults_on is None:
            return self._add(step, info, env_ids, final_obs, mask)
        try:
            faults.poll(self._faults_on)
        finally:  # an earlier call's error costs this one nothing
            self._add(step, info, env_ids, final_obs, mask)

    @guarded(CHANGES)
    def end_episodes(self, env_ids: Any = None) -> None:
        """For a caller that has reset its environments: closes their open episodes as truncated."""
        end = functools.partial(self._writer.end_episodes, self._writer.checked_envs(env_ids))
        is_one_kernel = not self._storage.writes_on_gpu
        self._guard.carry_out(Change(end, whole_meanwhile=is_one_kernel, writes_steps=True))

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
        discount: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Adds one whole episode: the arguments of `add`, each [T, ...], as true transitions.

        `terminated` and `truncated` may also be single flags, for the last step. An episode that
        has not ended is closed as truncated, and so is the ring's open one. It goes to the ring of
        `env`, by default the one with the most room. A refused call changes nothing.
        If `next_obs` is None, `obs` has T + 1 entries.
        """
        from rlbuffers.replay.adding import bulk, columns  # loads Numba

        schema, extras = self._settings.schema, extras | self._optional(discount, priority)
        data = columns.by_name(obs, action, reward, next_obs, terminated, truncated, extras)
        arrays = columns.as_columns(data, self.fields, final_obs_follows=next_obs is None)
        steps = columns.Columns(schema, arrays, final_obs_follows=next_obs is None)
        self._add_to_one_ring(bulk.Trajectory(schema, steps), env)

    @guarded(CHANGES)
    def extend(self, chunk: Chunk | bytes, env_ids: Any = None) -> int:
        """Adds a `Recorder`'s chunk to the rings of `env_ids`. Returns how many steps that was.

        One that the buffer has had is ignored. After a gap, a late chunk, another recorder or any
        other write, the rings' open episodes are closed as truncated.
        """
        chunk = chunk if isinstance(chunk, Chunk) else Chunk(chunk)
        write = self._extender.writer(chunk, self._writer.checked_envs(env_ids))
        if write is None:
            return 0
        self._guard.carry_out(Change(write, writes_steps=True, outlasts_a_full_disk=True))
        return self._extender.added()

    def add_from(self, source: "ReplayBuffer | PathLike") -> int:
        """Adds the episodes of another buffer, or of a snapshot. Returns how many steps are held.

        The fields need the same names and shapes; capacity, rings and storage may differ. Episodes
        go, oldest first, to the ring with the most room, and evict as `add` does. An open one is
        closed, and one longer than a ring is cut into truncated pieces. Priorities carry over
        between equal samplers.
        """
        from rlbuffers.replay import merging  # loads Numba

        if isinstance(source, str | os.PathLike):
            source = ReplayBuffer.load(source, **beside(self), relabel=False, sampler=False)
        if not isinstance(source, ReplayBuffer):
            raise ValueError(f"add_from takes a ReplayBuffer or a path, not {type(source)}.")
        return add_steps(self, source, merging.Adaptation())

    @guarded(CHANGES)
    def clear(self) -> None:
        """Evicts every transition. Open episodes go on, and captured graphs stay valid."""
        changes_on_host()
        self._guard.carry_out(Change(self._storage.clear, writes_steps=True))

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """Draws n-step transitions, with replacement. It never waits for the GPU."""
        draw, relabel = self._spec.draw, self._settings.relabel
        batch = (self._pick if draw.source == GIVEN else self._draw)(draw, batch_size)
        return hindsight.relabel(batch, relabel) if relabel else batch

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        across_episodes: bool = False,
        full: bool = False,
        final_step: bool = False,
        layout: str = "transition",
    ) -> Batch:
        """Draws runs of single steps, [B, T, ...], with `mask`, `is_first` and `is_last`.

        A run stops at its episode's end or the newest step, and the rest is zeros.
        across_episodes: runs on past an episode's end.
        full: draws only runs without padding.
        final_step: gives each final observation a slot of its own, with a zero action.
        layout: with "arrival", a slot is an observation and the step that led to it.
        """
        draw, length = drawing.sequences(
            self._spec,
            self._spec.draw.source,
            length,
            across_episodes=across_episodes,
            full=full,
            final_step=final_step,
            layout=layout,
        )
        if self.relabel:
            raise ValueError("Hindsight relabels single transitions, so it cannot draw sequences.")
        return (self._pick if draw.source == GIVEN else self._draw)(draw, batch_size, length)

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Each transition that is held now, once, in random order. The last batch may be smaller.

        One that is evicted before its turn is left out, and so are those added meanwhile.
        """
        size, relabel = whole_number(batch_size, "batch_size", 1), self.relabel
        draw = self._spec.draw._replace(source=GIVEN)
        batches = self._walk(lambda storage: walks.Epoch(storage, size), draw)
        return (hindsight.relabel(batch, relabel) for batch in batches) if relabel else batches

    def episodes(self) -> Iterator[Batch]:
        """Each episode that is held now, as single steps: ring after ring, oldest first."""
        batches = self._walk(walks.Episodes, Draw(GIVEN, sequences=True), 1)
        return (drawing.single_steps(batch) for batch in batches)

    # By key

    @guarded(LOOKS)
    def keys(self) -> Tensor:
        """The keys of all transitions: ring after ring, each oldest first."""
        self._storage.fetch_index()
        return torch.from_numpy(self._storage.index.keys()).to(self.device)

    @guarded(LOOKS)
    def ring_sizes(self) -> Tensor:
        """How many transitions each ring holds: [E] int64."""
        return self._storage.ring_sizes()

    @guarded(LOOKS)
    def key_at(self, env: Any, age: Any) -> Tensor:
        """The keys of transitions by their ring and age, where 0 is the newest; -1 for none."""
        return self._storage.key_at(*by_key.rings_and_ages(env, age, self.device))

    @guarded(DRAWS)
    def get(
        self,
        keys: Any,
        *,
        length: int | None = None,
        across_episodes: bool = False,
        final_step: bool = False,
        layout: str = "transition",
    ) -> Batch:
        """The n-step transitions with these keys, as they were added, each with weight 1.

        With `length`, the sequences that start there. The options are `sample_sequences`'s.
        """
        draw, options = Draw(GIVEN), {"across_episodes": across_episodes, "final_step": final_step}
        if length is not None:
            draw, length = drawing.sequences(self._spec, GIVEN, length, layout=layout, **options)
        elif across_episodes or final_step or layout != "transition":
            raise ValueError("These are options of sequences, so they need a length.")
        return self._drawer.get(draw, by_key.listed_keys(keys), length)

    @guarded(CHANGES)
    def update(self, keys: Any, /, **values: Any) -> None:
        """Rewrites extras, or the single steps' `reward`. A key that names none is ignored."""
        changes = by_key.new_values(self._settings.schema, by_key.as_keys(keys), values)
        self._guard.carry_out(Change(lambda: [self._storage.rewrite(*each) for each in changes]))

    @guarded(LOOKS)
    def priorities(self, keys: Any) -> Tensor:
        """float64, in the shape of `keys`; 0 for a key of -1, or of an overwritten row."""
        self._require_priorities()
        return self._storage.priorities(by_key.as_keys(keys))

    @guarded(CHANGES)
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Sets priorities from errors. A key of -1, or of an overwritten row, is ignored."""
        self._require_priorities()
        storage, (keys, errors) = self._storage, by_key.keys_and_errors(keys, errors)
        if keys.numel() <= storage.sets_priorities_at_once:
            storage.set_priorities(keys, errors)
        else:
            self._guard.carry_out(Change(lambda: storage.set_priorities(keys, errors)))

    # Counting

    @guarded(LOOKS, "len")
    def __len__(self) -> int:
        """The transitions that can be drawn now."""
        reads_count_of(self, "len({})", len)
        return self._storage.size()

    @guarded(LOOKS)
    def stats(self) -> dict[str, int]:
        """`size`, the counters, and whether every ring is `full`."""
        reads_count_of(self, "{}.stats()", ReplayBuffer.stats)
        rings = self._storage.rings()
        counts = {name: int(rings[name].sum()) for name in _COUNTERS}
        if self.on_bad_step == "drop" or self.writer == "device":
            counts["dropped"] = int(rings["dropped"].sum())
        if self._storage.writes_on_gpu:  # `add` cannot know
            self._writer.warn_of_breaks(counts["breaks"], counts["added"])
            self._writer.warn_of_fillers(rings)
            self._writer.warn_of_drops(rings, ' With on_bad_step="raise", the cause is named.')
        full = bool(filled_rows(rings).min() >= self._spec.ring_rows)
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

        For a PettingZoo parallel environment, each field has a first axis for the agents.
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
        discount: Any = None,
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
        data |= {} if discount is None else {"discount": discount}
        arrays = columns.as_columns(data, known := dict(fields or {}))
        fields = columns.fields_of(arrays, known)
        schema = Schema(fields)
        trajectory = bulk.Trajectory(schema, columns.Columns(schema, arrays))
        if capacity is None:
            capacity = trajectory.rows * (options.get("num_envs") or 1)
        buffer = cls(capacity, fields, **options)
        buffer._optional(None, data.get("priority"))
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
        sampler: AnySampler | Literal[False] | None = None,
        directory: PathLike | None = None,
        writer: str = "host",
    ) -> Self:
        """Opens a saved buffer on any device and storage. A damaged file raises `ValueError`.

        No code is run from the file, so a `Hindsight` or a sampler of your own must be passed
        again; False does without.
        """
        where = {"device": device, "storage": storage, "directory": directory, "writer": writer}
        return cls._load(snapshot.Reader.open(path), relabel, sampler, where)

    @guarded(CHANGES)
    def restore(self, path: PathLike) -> None:
        """Takes the contents of a saved buffer that is built like this one, in place.

        Captured graphs stay valid. The file is checked whole before anything is changed. The
        snapshot's keys name its transitions again, and those given out after it name nothing.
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
        if self._settings.own_sampler:
            return type(self)._unpickle, (*arguments, self.directory, self.writer, self.sampler)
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
        sampler: Any = None,
    ) -> Self:
        # Pickles name this method and these arguments, so both must stay.
        wanted: torch.device | None = torch.device(device)
        if wanted and wanted.type == "cuda" and wanted.index >= torch.cuda.device_count():
            wanted, storage = None, storage if directory else "auto"
        where = {"device": wanted, "storage": storage, "directory": directory, "writer": writer}
        return cls._load(snapshot.Reader(MemoryFile(data), "The pickle"), relabel, sampler, where)

    def close(self) -> None:
        """Gives the memory back once the GPU is done with it. Replay no graph of it afterwards."""
        self._guard.close()
        if self._guard.storage is None:
            for name in ("_add", "_writer", "_extender", "_drawer", "_storage"):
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

    def _require_priorities(self) -> None:
        if not self._spec.prioritized:
            how = "uniformly" if self.sampler is None else f"with {self.sampler!r}"
            raise ValueError(f"This buffer draws {how}. Give it sampler=Prioritized() first.")

    def _optional(self, discount: Any, priority: Any) -> dict[str, Any]:
        if priority is not None:
            self._require_priorities()
        return optional(discount, priority)

    @guarded(DRAWS, "sample")
    def _draw(self, draw: Draw, batch_size: int, length: int | None = None) -> Batch:
        return self._drawer.draw(draw, batch_size, length)

    def _pick(self, draw: Draw, batch_size: int, length: int | None = None) -> Batch:
        """`pick` runs between two guarded calls, so that it may call the buffer itself."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._pick)(draw, batch_size, length)
        count, name = self._count_to_pick(batch_size, length), str(self._settings.own_sampler)
        with self._guard.lock:  # no other thread may evict what is picked
            picked = self.sampler.pick(self, count)
            keys, weights = by_key.checked_pick(name, picked, count, self.device)
            batch = self._picked(draw, keys, length)
        if weights is not None:
            batch.weight.mul_(weights)
        return batch

    @guarded(LOOKS, "sample")
    def _count_to_pick(self, batch_size: int, length: int | None) -> int:
        shape = self._drawer.shape(batch_size, length)
        self._drawer.require_transitions()
        return shape[0]

    @guarded(DRAWS, "sample")
    def _picked(self, draw: Draw, keys: Tensor, length: int | None) -> Batch:
        return self._drawer.picked(draw, keys, length)

    @guarded(DRAWS, "epoch")
    def _walk(
        self, begin: Callable[[Any], walks.Walk], draw: Draw, length: int | None = None
    ) -> Iterator[Batch]:
        walk = begin(self._storage)
        return iter(lambda: self._next_batch(walk, draw, length), None)

    @guarded(DRAWS, "epoch")
    def _next_batch(self, walk: walks.Walk, draw: Draw, length: int | None) -> Batch | None:
        keys = walk.next_keys()
        return None if keys is None else self._drawer.held(draw, keys, length)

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
        cls, reader: snapshot.Reader, relabel: Any, sampler: Any, where: Mapping[str, Any]
    ) -> Self:
        buffer = cls(**snapshot.arguments_for(reader, relabel, sampler), **where, seed=0)
        reader.read_into(buffer._storage, np.zeros(buffer._spec.envs, np.int64))
        return buffer

    def _restore(self, reader: snapshot.Reader) -> None:
        reader.verify_for(self._settings)
        saved = reader.header.settings
        values = {"n_step": self._settings.checked_n_step(saved.n_step), "gamma": saved.gamma}
        if isinstance(saved.sampler, Prioritized):
            values["beta"] = saved.sampler.beta
        changes_on_host()
        self._storage.wait()
        earlier_heads = self._storage.rings()["head"].copy()

        def take_contents() -> None:
            for name, value in values.items():
                self._assign(name, value)
            reader.read_into(self._storage, earlier_heads)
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


def replace_actions(buffer: ReplayBuffer, keys: Tensor, actions: Any) -> None:
    for change in by_key.rewrites(buffer._settings.schema, keys, {"action": actions}):
        buffer._storage.rewrite(*change)


def reseed(buffer: ReplayBuffer, seed: int) -> None:
    storage = buffer._storage
    highest = storage.read_state()["max_priority"]
    storage.seed(seed)
    storage.raise_max_priority(highest)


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
