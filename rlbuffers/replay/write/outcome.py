"""What writers find out about a step: its fault, its outcome, and what that does to its ring."""

from rlbuffers.replay.layout.index import FLAG_BITS

# A step's fault. Of several, the largest is reported.
NO_FAULT = 0
BAD_VALUE = 2  # plus the number of the argument; the device writer has a use for 1
NO_FINAL = 1 << 20  # it ends its episode, and its final observation is missing
NOT_SLIDING = NO_FINAL + 1  # plus the number of the leaf

# An outcome has the flags of the step's mark, where LIVE says that the step is kept. Then these:
CONTINUES = 1 << FLAG_BITS  # its obs is the ring's latest next_obs
OPENS = 2 << FLAG_BITS  # in a chunk, the rows of that obs come first
BAD = 4 << FLAG_BITS  # it was dropped for a fault
IN_CHUNKS = 2 * BAD - 1  # chunks hold the flags so far, whose values must therefore stay
STEPPED = 8 << FLAG_BITS  # the environment is not masked out
RESTARTS = 16 << FLAG_BITS  # it follows an episode's end, under autoreset=None
FILLER_LIKE = 32 << FLAG_BITS  # and it looks as if it only reset
FILLER_SHIFT = FLAG_BITS + 6  # the bits from here on are the ring's new `filler`

# A ring's `filler` is 0, or says which next step is the filler of next-step autoreset.
FILLER_AT_FINAL = 1  # one that starts at the final observation; any other follows a reset by hand
FILLER_ANYWHERE = 2  # any, since the ring's newest rows do not have that observation


def episode_rule(
    open_steps: int, is_kept: int, continues: int, ends: int, stack: int
) -> tuple[int, int, int, int, int]:
    """Flags are 0 or 1. It has no branch and no global, so Numba and Triton can both compile it.

    open_steps: how many steps the ring's open episode has; 0 if there is none.
    is_kept: the step is no filler, has no fault, and has a known target.
    continues: the step's obs is the ring's latest next_obs.
    ends: the step is terminated or truncated.

    Returns five numbers:
    closes: the open episode must first be closed as truncated.
    breaks: it closes because the step does not continue it.
    age: the step's number in its episode.
    new_rows: 0 for a step that is left out, 1 within an episode, and stack + 1 at its start.
    Then the ring's `open_steps` after the step.
    """
    closes = (1 - is_kept * continues) * (open_steps > 0)
    age = open_steps * continues * is_kept
    new_rows = is_kept * (1 + stack * (age == 0))
    return closes, closes * is_kept, age, new_rows, is_kept * (1 - ends) * (age + 1)
