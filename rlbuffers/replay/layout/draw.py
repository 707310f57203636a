"""`Draw`: what a buffer asks of its storage, in terms that both kinds of kernel share."""

from typing import NamedTuple

# Where the first transition of each sample comes from.
UNIFORM, PRIORITY, GIVEN, BY_EPISODE = range(4)

# Which goal hindsight gives a transition.
NO_RELABEL, FUTURE, FINAL, EPISODE = range(4)

# A draw of full windows tries this many starts, and then finds all full windows. Either way each
# is as likely as it should be.
TRIES = 256

# They are found by stretches of ranks, none longer than the steps in a full window, nor than this.
# So a window that starts in a stretch has the stretch's last step, and lies in that step's episode
# or, across episodes, in its ring. The starts that fit are the first ones of that part.
LONGEST_STRETCH = 1024

# What a draw on a GPU can report, as the detail of a fault.
NOTHING_TO_DRAW, BAD_KEY = range(2)


class Draw(NamedTuple):
    source: int
    relabel: int = NO_RELABEL
    sequences: bool = False
    across_episodes: bool = False
    full: bool = False
    final_step: bool = False  # final observations have slots of their own
    arrival: bool = False  # so has the newest one, and a slot has the step that led to its obs

    @property
    def random_numbers(self) -> int:
        """How many random numbers one sample has to itself."""
        if self.full:
            return TRIES + 1
        if self.relabel:
            return 3  # the transition, whether to relabel it, and its goal
        return int(self.source != GIVEN)

    @property
    def drawn_slot(self) -> int:
        """The slot of a sequence that has the key of the drawn transition."""
        return int(self.arrival)
