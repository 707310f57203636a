"""GPU storage whose steps the GPU writes. The index there is the master, and the host's a cache.

Replays add steps without any Python running, so the host never knows that its copy is current. It
compares the rings' counters, which every step changes, and fetches the rest if they differ.
"""

from collections.abc import Callable

import numpy as np
import torch

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.ops.launch import Launcher, programs_for
from rlbuffers.replay.adding.journal import Journal
from rlbuffers.replay.device_writer.index_gpu import index_steps, sum_episodes
from rlbuffers.replay.device_writer.writer import DeviceWriter, Tables
from rlbuffers.replay.layout.index import RING
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.storage.gpu import GpuStorage

_TILE = 64  # rings of a program. Their words lie far apart, so many small programs are fastest


class GpuWrittenStorage(GpuStorage):
    writes_on_gpu = True

    def __init__(self, spec: Spec, name: str) -> None:
        self._step = Journal(*[np.zeros(0)] * len(Journal._fields))  # stands for a step of the GPU
        super().__init__(spec, name)
        device, envs = spec.device, spec.envs
        stack = spec.schema.stack
        options = {"STACK": stack, "PRIORITIZED": spec.prioritized, "BY_EPISODE": spec.queues > 1}
        self._index_steps = Launcher(index_steps, device, TILE=_TILE, **options)
        self._sum_episodes = Launcher(sum_episodes, device, TILE=_TILE)
        self._is_lent = False
        self.tables = Tables(
            arena=self.arena,
            mirror=self.words,
            rings=torch.zeros(envs, RING.itemsize // 8, dtype=torch.int64, device=device),
            newest_rows=torch.zeros(self.newest_rows.shape, dtype=torch.uint8, device=device),
            outcomes=torch.zeros(envs, dtype=torch.int32, device=device),
            sizes=torch.zeros(spec.queues, envs, dtype=torch.int32, device=device),
            touched=torch.full((envs * (stack + 2), TOUCH.itemsize // 8), -1, device=device),
            envs=envs,
            ring_rows=self.index.ring_rows,
        )

    def own_writer(self, settings: Settings) -> Callable[..., None]:
        return DeviceWriter(settings, self)

    def begin_step(self) -> None:
        """The step is `pending` like a journal, so that the guard completes it after a Ctrl-C."""
        self.tell_graphs()
        self.pending = self._step

    def _apply(self, journal: Journal) -> None:
        if journal is not self._step:
            return super()._apply(journal)
        _, mirror, rings, _, outcomes, sizes, touched, envs, ring_rows = self.tables
        programs = programs_for(envs, _TILE)
        self._index_steps(programs, mirror, rings, outcomes, sizes, touched, envs, ring_rows)
        if len(self.index.queues) > 1:
            self._sum_episodes(programs, mirror, sizes, envs)
        if self._priorities:
            self._priorities.reset(touched, len(touched))
            touched.fill_(-1)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return self._holds(self._moved(torch.from_numpy(keys))).numpy(force=True)

    def size(self) -> int:
        rings = self.rings()
        return int((rings["added"] - rings["evicted"]).sum())

    def rings(self) -> np.ndarray:
        if self._is_lent:
            return self.index.rings
        works_on_host("Reading the buffer's index", "Do so outside the graph.")
        return self.tables.rings.to("cpu", copy=True).numpy().view(RING)[:, 0]

    def fetch_index(self) -> None:
        if not np.array_equal(rings := self.rings(), self.index.rings):
            torch.from_numpy(self.index.words).copy_(self.words)
            torch.from_numpy(self.newest_rows).copy_(self.tables.newest_rows)
            self.index.rings[:] = rings  # last, so that an interrupted fetch is made again

    def lend_index(self) -> None:
        self.fetch_index()
        self._is_lent = True

    def return_index(self) -> None:
        if self._is_lent:
            self._send_rings()
            self._is_lent = False

    def index_changed(self) -> None:
        super().index_changed()
        self._send_rings()

    def _send_rings(self) -> None:
        words = self.index.rings.view(np.int64).reshape(self.spec.envs, -1)
        self.tables.rings.copy_(torch.from_numpy(words))
        self.tables.newest_rows.copy_(torch.from_numpy(self.newest_rows))
        sizes = np.stack([queue.added - queue.evicted for queue in self.index.queues])
        self.tables.sizes.copy_(torch.from_numpy(sizes))
