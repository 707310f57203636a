"""`ReplayBuffer`: the public calls. Each checks its arguments, and hands the work on."""

import copy
import multiprocessing.context
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import line_of_user, whole_number
from rlbuffers.files import MemoryFile, replace
from rlbuffers.memory.graph_safety import held_for_graphs, reads_count_of
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.ops.faults import Faults
from rlbuffers.replay import drawer, snapshot
from rlbuffers.replay import keys as by_key
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.codecs import codec_for
from rlbuffers.replay.guard import CHANGES, DRAWS, LOOKS, SAVES, CallGuard, guarded
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.layout.index import filled_rows
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.layout.spec import GIVEN, Draw
from rlbuffers.replay.samplers import AnySampler, Prioritized, formula_of, watch_beta
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store import open_storage
from rlbuffers.replay.write.datasets.columns import Columns, as_columns, by_name, fields_of
from rlbuffers.replay.write.datasets.merge import Adaptation, merge, read_source
from rlbuffers.replay.write.datasets.trajectory import Trajectory
from rlbuffers.replay.write.host import HostWriter
from rlbuffers.replay.write.opening import open_writer, storage_for
from rlbuffers.replay.write.step import Step
from rlbuffers.signals import deferred_signals

PathLike = str | os.PathLike[str]

_COUNTERS = ("added", "evicted", "episodes", "breaks")


class ReplayBuffer:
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
        self._spec = settings.spec(resolve_device(device))
        codec = codec_for(settings.schema)(self._spec)
        faults = Faults(f"The buffer was made at {line_of_user()}.")
        with torch.inference_mode(False):
            name = storage_for(writer, storage, codec)
            self._storage = open_storage(name, codec, directory, faults)
            self._writer = open_writer(writer, settings, self._storage)
        engine = self._storage.engine
        weakref.finalize(engine, faults.retire)
        self._drawer = drawer.Drawer(self._writer)
        self._guard = CallGuard(engine)
        # These can be read even once the buffer is closed.
        self._writer_name = writer
        self._storage_name = self._storage.rows.name
        self._directory = self._storage.rows.directory
        self._capturable = engine.capturable
        self._fixed_bytes = self._storage.fixed_bytes

        self._storage.seed(seed)
        self._assign("n_step", settings.n_step)
        self._assign("gamma", settings.gamma)
        if settings.priorities is not None:
            for name, value in formula_of(settings.priorities)._asdict().items():
                self._assign(name, value)
            watch_beta(settings.priorities, self._set_beta)
        if relabel:
            self._assign("relabel_ratio", relabel.ratio)
        engine.wait()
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
        if priority is not None:
            self._require_priorities()
        self._writer.add(
            Step(
                obs,
                action,
                reward,
                next_obs,
                terminated,
                truncated,
                extras,
                discount,
                priority,
                info,
                env_ids,
                final_obs,
                mask,
            )
        )

    @guarded(CHANGES)
    def end_episodes(self, env_ids: Any = None) -> None:
        """For a caller that has reset its environments: closes their open episodes as truncated."""
        self._writer.end_episodes(self._writer.checked_envs(env_ids))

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
        if priority is not None:
            self._require_priorities()
        step = Step(
            obs, action, reward, next_obs, terminated, truncated, extras, discount, priority
        )
        schema, final_obs_follows = self._settings.schema, next_obs is None
        arrays = as_columns(by_name(step), self.fields, final_obs_follows)
        self._add_to_one_ring(Columns(schema, arrays, final_obs_follows).checked(), env)

    @guarded(CHANGES)
    def extend(self, chunk: Chunk | bytes, env_ids: Any = None) -> int:
        """Adds a `Recorder`'s chunk to the rings of `env_ids`. Returns how many steps that was.

        One that the buffer has had is ignored. After a gap, a late chunk, another recorder or any
        other write, the rings' open episodes are closed as truncated.
        """
        chunk = chunk if isinstance(chunk, Chunk) else Chunk(chunk)
        return self._writer.extend(chunk, self._writer.checked_envs(env_ids))

    def add_from(self, source: "ReplayBuffer | PathLike") -> int:
        """Adds the episodes of another buffer, or of a snapshot. Returns how many steps are held.

        The fields need the same names and shapes; capacity, rings and storage may differ. Episodes
        go, oldest first, to the ring with the most room, and evict as `add` does. An open one is
        closed, and one longer than a ring is cut into truncated pieces. Priorities carry over
        between equal samplers.
        """
        if isinstance(source, str | os.PathLike):
            source = ReplayBuffer.load(
                source, **scratch_options(self), relabel=False, sampler=False
            )
        if not isinstance(source, ReplayBuffer):
            raise ValueError(f"add_from takes a ReplayBuffer or a path, not {type(source)}.")
        return add_steps(self, source, Adaptation())

    @guarded(CHANGES)
    def clear(self) -> None:
        """Evicts every transition. Open episodes go on, and captured graphs stay valid."""
        with self._writer.long_change():
            self._storage.clear()

    # Drawing

    def sample(self, batch_size: int) -> Batch:
        """Draws n-step transitions, with replacement. It never waits for the GPU."""
        draw, relabel = self._spec.draw, self._settings.relabel
        batch = (
            self._pick(draw, batch_size) if draw.source == GIVEN else self._draw(draw, batch_size)
        )
        return relabel.apply(batch) if relabel else batch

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
        draw, length = drawer.sequences(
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
        if draw.source == GIVEN:
            return self._pick(draw, batch_size, length)
        return self._draw(draw, batch_size, length)

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Each transition that is held now, once, in random order. The last batch may be smaller.

        One that is evicted before its turn is left out, and so are those added meanwhile.
        """
        size, relabel = whole_number(batch_size, "batch_size", 1), self.relabel
        draw = self._spec.draw._replace(source=GIVEN)
        batches = self._walk(lambda writer: drawer.Epoch(writer, size), draw)
        return (relabel.apply(batch) for batch in batches) if relabel else batches

    def episodes(self) -> Iterator[Batch]:
        """Each episode that is held now, as single steps: ring after ring, oldest first."""
        batches = self._walk(drawer.Episodes, Draw(GIVEN, sequences=True), 1)
        return (drawer.single_steps(batch) for batch in batches)

    # By key

    @guarded(LOOKS)
    def keys(self) -> Tensor:
        """The keys of all transitions: ring after ring, each oldest first."""
        self._writer.fetch_index()
        return torch.from_numpy(self._storage.index.keys()).to(self.device)

    @guarded(LOOKS)
    def ring_sizes(self) -> Tensor:
        """How many transitions each ring holds: [E] int64."""
        return self._storage.ring_sizes()

    @guarded(LOOKS)
    def key_at(self, env: Any, age: Any) -> Tensor:
        """The keys of transitions by their ring and age, where 0 is the newest; -1 for none."""
        return self._storage.engine.key_at(*by_key.rings_and_ages(env, age, self.device))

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
            draw, length = drawer.sequences(self._spec, GIVEN, length, layout=layout, **options)
        elif across_episodes or final_step or layout != "transition":
            raise ValueError("These are options of sequences, so they need a length.")
        return self._drawer.get(draw, by_key.listed_keys(keys), length)

    @guarded(CHANGES)
    def update(self, keys: Any, /, **values: Any) -> None:
        """Rewrites extras, or the single steps' `reward`. A key that names none is ignored."""
        extras = self._settings.schema.extras
        if not values or not values.keys() <= {"reward", *extras}:
            raise ValueError(
                f"update() rewrites extras and the reward, and this buffer has {list(extras)}, "
                f"but it was given {list(values)}."
            )
        rewrite(self, by_key.as_keys(keys), values)

    @guarded(LOOKS)
    def priorities(self, keys: Any) -> Tensor:
        """float64, in the shape of `keys`; 0 for a key of -1, or of an overwritten row."""
        self._require_priorities()
        return self._storage.priorities(by_key.as_keys(keys))

    @guarded(CHANGES)
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Sets priorities from errors. A key of -1, or of an overwritten row, is ignored."""
        self._require_priorities()
        self._storage.engine.set_priorities(*by_key.keys_and_errors(keys, errors))

    # Counting

    @guarded(LOOKS, "len")
    def __len__(self) -> int:
        """The transitions that can be drawn now."""
        reads_count_of(self, "len({})", len)
        return self._writer.size()

    @guarded(LOOKS)
    def stats(self) -> dict[str, int]:
        """`size`, the counters, and whether every ring is `full`."""
        reads_count_of(self, "{}.stats()", ReplayBuffer.stats)
        rings = self._writer.rings()
        counts = {name: int(rings[name].sum()) for name in _COUNTERS}
        if self.on_bad_step == "drop" or self.writer == "device":
            counts["dropped"] = int(rings["dropped"].sum())
        if not self._writer.index_is_current:  # `add` cannot know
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
        finite: bool = False,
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

        read = spaces.read_env(
            env, extras, store, frame_stack, stack_axis, overflow, compress, finite
        )
        buffer = cls(capacity, **read | options)
        is_a_guess = "autoreset" not in options and spaces.guesses_autoreset(env)
        buffer._writer.autoreset_is_a_guess = is_a_guess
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
        step = Step(obs, action, reward, next_obs, terminated, truncated, extras or {}, discount)
        arrays = as_columns(by_name(step), known := dict(fields or {}))
        fields = fields_of(arrays, known)
        trajectory = Columns(Schema(fields), arrays).checked()
        if capacity is None:
            capacity = trajectory.rows * (options.get("num_envs") or 1)
        buffer = cls(capacity, fields, **options)
        if "priority" in arrays:
            buffer._require_priorities()
        buffer._add_to_one_ring(trajectory, 0)
        return buffer

    # Saving and closing

    def save(self, path: PathLike) -> None:
        """Writes everything to one file, which appears whole or not at all."""
        self._save(path, task=None)

    @guarded(SAVES, "save")
    def _save(self, path: PathLike, task: str | None) -> None:
        storage = self._writer.settled_storage()
        replace(path, lambda file: snapshot.write(file, self._settings, storage, task))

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
        storage = self._writer.settled_storage()
        return {"snapshot": torch.from_numpy(snapshot.as_array(self._settings, storage))}

    @guarded(CHANGES)
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """As `restore`, from a `state_dict`."""
        self._restore(snapshot.Reader.of_state_dict(state))

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            raise RuntimeError(
                "A process that is being started would get only a stale copy of this buffer. Use "
                "it in the process that adds to it; for a DataLoader, set num_workers=0."
            )
        data = self.state_dict()["snapshot"].numpy()
        sampler = self.sampler if self._settings.own_sampler else None
        arguments = (data, str(self.device), self.storage, self.relabel)
        return type(self)._unpickle, (*arguments, self.directory, self.writer, sampler)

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
        self._guard.close(self._release)

    def _release(self) -> None:
        engine = self._storage.engine
        engine.wait()
        with deferred_signals():
            self._guard.engine = None
            held_for_graphs.discard(engine)
            del self._storage, self._writer, self._drawer

    def __repr__(self) -> str:
        held = f"{self._writer.size():,} transitions" if self._guard.engine else "closed"
        return f"ReplayBuffer({held}, {self.capacity:,} rows, {self.storage} -> {self.device})"

    # What it was made with

    @property
    def nbytes(self) -> int:
        """The size of the arena, the index, the priorities and the pages of compressed frames."""
        return self._fixed_bytes + (self._storage.codec.nbytes if self._guard.engine else 0)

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
    def agents(self) -> tuple[str | int, ...] | None:
        """The agents' order along the first axis of each field."""
        return self._settings.agents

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
        return self._writer_name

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
    def capturable(self) -> bool:
        """Whether a graph can hold its draws. If not, draw outside and pass the batch."""
        return self._capturable

    @property
    def directory(self) -> str | None:
        return self._directory

    # Settings that can be changed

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
        with deferred_signals():
            self._assign(name, value)

    @guarded(CHANGES, "setattr")
    def _take_beta(self, beta: float) -> None:
        """The sampler holds back signals meanwhile."""
        self._assign("beta", beta)

    def _assign(self, name: str, value: float) -> None:
        self._storage.set(name, value)
        if name in ("n_step", "gamma"):
            setattr(self._settings, name, value)

    def _set_beta(self, beta: float) -> None:
        """The sampler calls this with each new beta."""
        if self._guard.engine is not None and self._storage.index.header["beta"] != beta:
            self._take_beta(beta)

    # The guarded parts of the calls that run the user's code between them

    def _require_priorities(self) -> None:
        if not self._spec.prioritized:
            how = "uniformly" if self.sampler is None else f"with {self.sampler!r}"
            raise ValueError(f"This buffer draws {how}. Give it sampler=Prioritized() first.")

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
        self, begin: Callable[[HostWriter], drawer.Walk], draw: Draw, length: int | None = None
    ) -> Iterator[Batch]:
        walk = begin(self._writer)
        return iter(lambda: self._next_batch(walk, draw, length), None)

    @guarded(DRAWS, "epoch")
    def _next_batch(self, walk: drawer.Walk, draw: Draw, length: int | None) -> Batch | None:
        keys = walk.next_keys()
        return None if keys is None else self._drawer.held(draw, keys, length)

    @guarded(CHANGES, "add_episode")
    def _add_to_one_ring(self, trajectory: Trajectory, env: int | None) -> None:
        with self._writer.long_change():
            pieces = trajectory.in_one_ring(self._storage.index, env)
            if self.n_step > 1:
                self._writer.warn_of_breaks(trajectory.breaks, trajectory.steps)
            trajectory.write(self._writer, pieces)

    @guarded(CHANGES, "add")
    def _add_rollout(self, rollout: Step) -> None:
        self._writer.add_rollout(rollout)

    @guarded(CHANGES, "add_from")
    def _merge(self, source: HostWriter | Mapping[str, Any], adaptation: Adaptation) -> int:
        return merge(self._writer, source, adaptation)

    @guarded(SAVES, "add_from")
    def _merge_into(self, target: "ReplayBuffer", adaptation: Adaptation) -> int:
        return target._merge(self._writer, adaptation)

    # Reading a snapshot

    @classmethod
    def _load(
        cls, reader: snapshot.Reader, relabel: Any, sampler: Any, where: Mapping[str, Any]
    ) -> Self:
        buffer = cls(**snapshot.arguments_for(reader, relabel, sampler), **where, seed=0)
        reader.read_into(buffer._storage, np.zeros(buffer._spec.envs, np.int64))
        buffer._writer.send_rings()
        return buffer

    def _restore(self, reader: snapshot.Reader) -> None:
        reader.verify_for(self._settings)
        saved, storage = reader.header.settings, self._storage
        n_step = self._settings.checked_n_step(saved.n_step)
        with self._writer.long_change():
            try:
                self._assign("n_step", n_step)
                self._assign("gamma", saved.gamma)
                reader.read_into(storage, earlier_heads=storage.index.rings["head"].copy())
            except Exception:
                self._release()  # half of two buffers must never be sampled
                raise
            if isinstance(saved.sampler, Prioritized):
                self._assign("beta", saved.sampler.beta)
                self.sampler.beta = saved.sampler.beta


# What the trainer and the adapters need beyond the public calls


def add_steps(buffer: ReplayBuffer, source: Any, adaptation: Adaptation) -> int:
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


def add_rollout(buffer: ReplayBuffer, *transitions: Any, **extras: Any) -> None:
    """`add` for each time in turn, with arrays of [num_envs, time, ...]."""
    buffer._add_rollout(Step(*transitions)._replace(extras=extras))


def rows_for(buffer: ReplayBuffer, source: Any, adaptation: Adaptation) -> int:
    """The rows that `add_steps` would need for all of `source`, in one ring of such a buffer."""
    steps = source._writer if isinstance(source, ReplayBuffer) else source
    return read_source(buffer._settings, steps, adaptation)[0].rows


def save_with_task(buffer: ReplayBuffer, path: PathLike, task: str) -> None:
    """`save`, with a text in the header that says which task the steps are from."""
    buffer._save(path, task)


def rewrite(buffer: ReplayBuffer, keys: Tensor, values: Mapping[str, Any]) -> None:
    """`update`, also of the action."""
    engine = buffer._storage.engine
    engine.rewrite(by_key.rewrites(buffer._settings.schema, keys, values, engine.faults))


def reseed(buffer: ReplayBuffer, seed: int) -> None:
    storage = buffer._storage
    highest = storage.read_state()["max_priority"]
    storage.seed(seed)
    storage.raise_max_priority(highest)


def scratch_options(buffer: ReplayBuffer) -> dict[str, Any]:
    """The options that place a passing buffer that may be as large as this one."""
    storage = "host" if buffer.directory is None else "disk"
    return {"device": "cpu", "storage": storage, "directory": buffer.directory}


def settings_of(buffer: ReplayBuffer) -> Settings:
    return buffer._settings


# Pickles name the class by its public path, which outlasts this module's.
ReplayBuffer.__module__ = "rlbuffers"
