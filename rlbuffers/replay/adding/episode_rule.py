"""The episode rule: what one step does to its ring."""

# A ring's `filler` is 0, or says which next step is the filler of next-step autoreset.
FILLER_AT_FINAL = 1  # one that starts at the final observation; any other follows a reset by hand
FILLER_ANYWHERE = 2  # any, since the ring's newest rows do not have that observation


def episode_rule(
    open_steps: int,
    is_filler: int,
    is_dropped: int,
    continues: int,
    ends: int,
    next_filler: int,
    stack: int,
) -> tuple[int, int, int, int, int, int]:
    """Flags are 0 or 1. It has no branch and no global, so Numba and Triton can both compile it.

    open_steps: how many steps the ring's open episode has; 0 if there is none.
    is_filler: this is the step after an end under next-step autoreset, which is left out.
    is_dropped: the step is left out for a bad value, or for want of its final observation.
    continues: the step's obs is the ring's latest next_obs.
    ends: the step is terminated or truncated.
    next_filler: the ring's `filler` if the step ends; 0 without next-step autoreset.

    Returns six numbers:
    closes: the open episode must first be closed as truncated.
    breaks: it closes because the step does not continue it.
    age: the step's number in its episode.
    new_rows: 0 for a step that is left out, 1 within an episode, and stack + 1 at its start.
    Then the ring's `open_steps` and `filler` after the step.
    """
    kept = (1 - is_filler) * (1 - is_dropped)
    closes = (1 - kept * continues) * (open_steps > 0)
    age = open_steps * continues * kept
    new_rows = kept * (1 + stack * (age == 0))
    filler = (1 - is_filler) * ends * next_filler
    return closes, closes * kept, age, new_rows, kept * (1 - ends) * (age + 1), filler
