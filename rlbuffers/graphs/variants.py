"""`Variants`: the records for one kind of arguments, each under its own guards."""

from collections import Counter

from rlbuffers.graphs.causes import CannotRecord, Cause
from rlbuffers.graphs.guards.checks import Label
from rlbuffers.graphs.record import Record

# A miss is a call that finds a changed value. Replays pay for misses, and so many may be unpaid.
_MOST_MISSES = 16
_REPLAYS_FOR_A_MISS = 25
_MOST_STALE = 2  # records whose values have changed, and may come back
_FIRST_REST, _LONGEST_REST = 200, 20_000  # calls


class Variants:
    """A call that fits no record is eager, and the next such call starts a record.

    After a refusal, or a call without tensor work, such calls `rest`: they stay eager for a while,
    and are then watched again.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.refusal: CannotRecord | None = None
        self.is_warm = False
        self.copies_grads = False
        self._rest = self._idle_calls = 0
        self._next_rest = _FIRST_REST
        self._misses = 0.0
        self._changes: Counter[Label] = Counter()

    def find(self) -> Record | None:
        for place, record in enumerate(self.records):
            # One that has shown causes takes any call, since its function changes what it reads.
            if record.causes or record.guards.hold():
                if record.graph is None:
                    return record
                if record.graph.gradients.are_held():
                    self.copies_grads = True
                    del self.records[place]
                    return None
                if place:
                    self.records.insert(0, self.records.pop(place))
                self._misses = max(self._misses - 1 / _REPLAYS_FOR_A_MISS, 0)
                return record
        return None

    def rests(self) -> bool:
        if self._rest > 0:
            self._rest -= 1
            return True
        if self.refusal and not self.refusal.for_good:
            self.refusal = None
        return self.refusal is not None

    def note_miss(self, other_causes: list[Cause]) -> None:
        """Drops what is out of date, and refuses if the guards never settle."""
        failures = [
            [label for label in record.guards.failed() if not label.is_mode]
            for record in self.records
        ]
        if failures and all(failures):
            self._misses += 1
            self._changes.update(set(sorted(failures, key=len)[0]))
        stale = [record for record, failed in zip(self.records, failures, strict=True) if failed]
        stale.sort(key=lambda record: bool(record.guards.dead))
        for place, record in enumerate(stale):
            if place >= _MOST_STALE or (record.guards.dead and place):
                self.records.remove(record)
        if self._misses > _MOST_MISSES:
            often = max(self._changes.values()) / 4
            causes = [label.unsettled() for label, n in self._changes.items() if n >= often]
            self.records = [record for record in self.records if record not in stale]
            self._misses, self._changes = _MOST_MISSES / 2, Counter()
            self.refuse(CannotRecord(*causes, *other_causes))

    def add(self, record: Record) -> None:
        self.records.insert(0, record)
        self.is_warm = False

    def review(self, record: Record) -> None:
        """After a call that the record has watched."""
        if record.is_idle:
            self.records.remove(record)
            self._rest = min(self._idle_calls // 4, _FIRST_REST)
            self._idle_calls += self._rest + 2
            self._misses = 0
        elif record.is_refused:
            self.records.remove(record)
            self.refuse(CannotRecord(*record.causes))
        elif record.causes:
            self.records.sort(key=lambda each: each is record)

    def refuse(self, refusal: CannotRecord) -> None:
        self.refusal = refusal
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
