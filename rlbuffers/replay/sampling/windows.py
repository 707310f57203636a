"""How many windows start in an episode, worked out from the queue of its ring's episodes."""


def count_windows(
    to_next: int,
    to_newest: int,
    later: int,
    newest_final: int,
    stack: int,
    length: int,
    across_episodes: int,
    final_step: int,
) -> tuple[int, int]:
    """Flags are 0 or 1. It has no branch and no global, so Numba and Triton can both compile it.

    to_next, to_newest: rows from the episode's first to the next one's, and to the ring's newest.
    later: how many episodes follow in the ring.
    newest_final: with `final_step`, the observation after the ring's newest step has a slot.

    Returns the episode's steps, and how many slots from its first start a window of `length`
    without padding. That may be more than its steps, or negative.
    """
    steps = (later > 0) * (to_next - stack) + (later == 0) * (to_newest + 1)
    own = steps + final_step * ((later == 0) * (newest_final - 1) + 1)
    in_ring = to_newest + 1 - stack * later + final_step * (later + newest_final)
    return steps, own + across_episodes * (in_ring - own) - length + 1
