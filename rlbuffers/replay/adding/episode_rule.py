"""The episode rule: what one step does to its ring."""


def episode_rule(
    open_steps: int,
    is_filler: int,
    continues: int,
    ends: int,
    next_step_reset: int,
    stack: int,
) -> tuple[int, int, int, int, int]:
    """Flags are 0 or 1. It has no branch and no global, so Numba and Triton can both compile it.

    open_steps: how many steps the ring's open episode has; 0 if there is none.
    is_filler: this is the step after an end under next-step autoreset, which is left out.
    continues: the step's obs is the ring's latest next_obs.
    ends: the step is terminated or truncated.

    Returns five numbers:
    breaks: the open episode must first be closed as truncated.
    age: the step's number in its episode.
    new_rows: 0 for a filler, 1 within an episode, and stack + 1 at its start.
    Then the ring's `open_steps` and `filler` after the step.
    """
    kept = 1 - is_filler
    breaks = kept * (1 - continues) * (open_steps > 0)
    age = open_steps * continues
    new_rows = kept * (1 + stack * (age == 0))
    return breaks, age, new_rows, kept * (1 - ends) * (age + 1), kept * ends * next_step_reset
