"""`Drafter`: an `Intake` whose steps go to chunks."""

import os
import secrets

import numpy as np

from rlbuffers.replay.adding.intake import Intake
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.steps_cpu import Written
from rlbuffers.replay.chunks import format
from rlbuffers.replay.chunks.record_cpu import FILLED, Draft, record_ends, record_steps
from rlbuffers.replay.layout.index import RING
from rlbuffers.replay.settings import Settings


class Drafter(Intake):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, np.zeros(settings.envs, RING))
        self._schema = schema = settings.schema
        self._signature = format.signature(settings)
        self._newest_rows = np.zeros((settings.envs, schema.stack, schema.row_bytes), np.uint8)
        widths = (format.entry_bytes(schema), schema.row_bytes)
        entries, rows = (np.zeros((0, width), np.uint8) for width in widths)
        self._draft = Draft(entries, rows, np.array([(1, 0, 0, 0)], FILLED))
        self._ids: dict[int, int] = {}  # by process, since each fork goes its own way

    @property
    def steps(self) -> int:
        return int(self._draft.filled["steps"][0])

    def end_episodes(self, envs: np.ndarray) -> None:
        record_ends(self._with_room(len(envs)), self._rings, envs)

    def take(self) -> format.Chunk:
        draft, recorder = self._draft, 1 + secrets.randbelow(format.MOST_NUMBERS - 1)
        number, steps, entries, rows = draft.filled.item()
        name = (self._ids.setdefault(os.getpid(), recorder), number, len(self._rings))
        tables = draft.entries[:entries], draft.rows[:rows]
        chunk = format.assembled(name, steps, self._signature, *tables)
        draft.filled[0] = (number + 1, 0, 0, 0)  # at once, so that no step is ever sent twice
        return chunk

    def _write(self, staging: Staging, envs: np.ndarray, autoreset: int, drop_bad: bool) -> Written:
        tables = (self._with_room(len(envs)), self._rings, self._newest_rows)
        options = (self._schema.rewards, envs, autoreset, drop_bad)
        return record_steps(*tables, staging.steps, *options)

    def _with_room(self, steps: int) -> Draft:
        entries, rows, filled = self._draft
        _, _, used_entries, used_rows = filled.item()
        needed = used_entries + steps, used_rows + steps * (self._schema.stack + 1)
        if needed[0] > len(entries) or needed[1] > len(rows):
            self._draft = Draft(_grown(entries, needed[0]), _grown(rows, needed[1]), filled)
        return self._draft


def _grown(table: np.ndarray, needed: int) -> np.ndarray:
    return table if needed <= len(table) else np.pad(table, ((0, 2 * needed - len(table)), (0, 0)))
