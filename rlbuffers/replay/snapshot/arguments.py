"""The arguments that build a buffer for a snapshot, with the code that a file cannot hold."""

from typing import Any

from rlbuffers.replay.samplers import Prioritized, keeps_priorities, same_priorities
from rlbuffers.replay.snapshot.file import Reader

_AS_SAVED = ("capacity", "num_envs", "n_step", "gamma", "autoreset", "missing_final", "on_bad_step")


def arguments_for(reader: Reader, relabel: Any, sampler: Any) -> dict[str, Any]:
    """For `relabel` and `sampler`, None asks for the saved one, and False does without code."""
    saved = reader.header.settings
    if reader.header.relabel and relabel is None:
        raise ValueError(
            f"{reader.source} was saved with a Hindsight ({reader.header.relabel}), whose "
            f"functions are not stored. Pass it again: "
            f"load(..., relabel=Hindsight(reward_fn, ...))."
        )
    if saved.own_sampler and sampler is None:
        raise ValueError(
            f"{reader.source} was saved with the sampler {saved.own_sampler}, whose code is not "
            f"stored. Pass it again: load(..., sampler={saved.own_sampler}(...)), or sampler=False."
        )
    if sampler is None or sampler is False:
        sampler = saved.sampler
    given = sampler if keeps_priorities(sampler) else None
    if (given, saved.priorities) != (None, None) and not same_priorities(given, saved.priorities):
        raise ValueError(
            f"{reader.source} has the priorities of {saved.priorities}, so it cannot be loaded "
            f"with {sampler!r}. Make a buffer with that sampler, and call its add_from(path)."
        )
    if isinstance(sampler, Prioritized) and isinstance(saved.sampler, Prioritized):
        sampler.beta = saved.sampler.beta
    settings = {name: getattr(saved, name) for name in (*_AS_SAVED, "agents")}
    return {
        **settings,
        "fields": saved.schema.fields,
        "sampler": sampler,
        "relabel": relabel or None,
    }
