"""`Draw`: what a buffer asks of its storage, in terms that both kinds of kernel share."""

from typing import NamedTuple

# Where the first transition of each sample comes from.
UNIFORM, PRIORITY, GIVEN = range(3)

# Which goal hindsight gives a transition.
NO_RELABEL, FUTURE, FINAL, EPISODE = range(4)

# A draw of full windows tries this many starts, and then weighs every live row. Either way each
# full window is as likely as it should be.
TRIES = 256


class Draw(NamedTuple):
    source: int
    relabel: int = NO_RELABEL
    sequences: bool = False
    across_episodes: bool = False
    full: bool = False
    final_step: bool = False

    @property
    def random_numbers(self) -> int:
        """How many random numbers one sample has to itself."""
        if self.source == GIVEN:
            return 0
        if self.full:
            return TRIES + 1
        return 3 if self.relabel else 1  # the transition, whether to relabel it, and its goal
