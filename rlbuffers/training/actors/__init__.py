"""Many actors on Ray, and one learner. Ray is imported only once a run asks for actors."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.envs import missing_extra
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError
from rlbuffers.training.learner import Learner
from rlbuffers.training.returns import ReturnFeed

if TYPE_CHECKING:
    from rlbuffers.training.actors.pool import ActorPool


def check_config(config: RunConfig, ranks: int) -> None:
    if ranks > 1:
        raise UsageError(f"Actors feed one learner, but there are {ranks} ranks. Use one device.")
    if config.env.vectorization == "async":
        raise UsageError("Each actor is a process already. Use env.vectorization=sync.")
    if config.buffer.get("writer") == "device":
        raise UsageError("The steps of actors arrive on the host. Leave buffer.writer=device out.")
    try:
        importlib.import_module("ray")
    except ImportError as error:
        raise missing_extra("actors.count", "ray", error) from None


def open_pool(
    config: RunConfig,
    agent: Agent,
    buffer: ReplayBuffer,
    learner: Learner,
    normalizer: Normalizer | None,
    return_feed: ReturnFeed | None,
    stack: contextlib.ExitStack,
) -> "ActorPool":
    """`stack` stops the actors, and a Ray that was started for them."""
    from rlbuffers.training.actors.cluster import connected
    from rlbuffers.training.actors.pool import ActorPool

    stack.enter_context(connected(config.actors))
    return stack.enter_context(
        contextlib.closing(ActorPool(config, agent, buffer, learner, normalizer, return_feed))
    )
