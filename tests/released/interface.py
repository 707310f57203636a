"""The documented names and settings, as text that a later release can be held to."""

import ast
import inspect
import pkgutil
from pathlib import Path

import hydra
from omegaconf import OmegaConf

from rlbuffers import Arena, Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from rlbuffers.agents import Agent
from rlbuffers.ops import BadIndexError
from rlbuffers.training import load_policy

# For each object, its members. "()" is the object's own signature. A name with "." is an attribute
# of an instance, and one with "=" can be set too.
DOCUMENTED = {
    "rlbuffers.ReplayBuffer": (
        "() for_env from_transitions load add add_episode end_episodes sample sample_sequences "
        "update_priorities keys get update stats close save restore state_dict load_state_dict "
        "__len__ =n_step =gamma .nbytes .capacity .fields .num_envs .autoreset .sampler .relabel "
        ".device .storage extend add_from clear epoch episodes ring_sizes key_at priorities "
        ".agents .missing_final .on_bad_step .writer .directory .capturable"
    ),
    "rlbuffers.Field": "() .shape .dtype .store .overflow .stack .stack_axis",
    "rlbuffers.Batch": (
        "() to split cat keys values items get __len__ __iter__ __contains__ __getitem__ "
        "__setitem__"
    ),
    "rlbuffers.Prioritized": "() .alpha =beta .eps .normalize",
    "rlbuffers.LossAdjusted": "() .alpha",
    "rlbuffers.Hindsight": "() .reward_fn .terminated_fn .strategy .ratio",
    "rlbuffers.Arena": "() to close __getitem__ __setitem__ .block",
    "rlbuffers.transfer": "()",
    "rlbuffers.capture": "()",
    "rlbuffers.ByEpisode": "()",
    "rlbuffers.Recorder": "() for_env add",
    "rlbuffers.ops.CudnnConv2d": "() forward explain",
    "rlbuffers.ops.SafeEmbedding": "() forward",
    "rlbuffers.ops.BadIndexError": ".name .index .position .size",
    "rlbuffers.ops.safe_gather": "()",
    "rlbuffers.ops.safe_index_select": "()",
    "rlbuffers.ops.safe_scatter": "()",
    "rlbuffers.ops.safe_scatter_add": "()",
    "rlbuffers.ops.check": "()",
    "rlbuffers.ops.replace_layers": "()",
    "rlbuffers.ops.set_debug": "()",
    "rlbuffers.ops.view_bytes": "()",
    "rlbuffers.agents.Agent": (
        "act update optimizers initial_state on_step =sequence_length =capturable "
        "=sequence_options =extra_fields =steady"
    ),
    "rlbuffers.agents.DQN": "()",
    "rlbuffers.agents.RecurrentDQN": "()",
    "rlbuffers.agents.SAC": "()",
    "rlbuffers.agents.TD3": "()",
    "rlbuffers.agents.Encoder": "()",
    "rlbuffers.training.train": "()",
    "rlbuffers.training.load_policy": "() .reset .__call__",
    "rlbuffers.adapters.lightning.CheckIndices": "()",
    "rlbuffers.adapters.lightning.Collect": "()",
    "rlbuffers.adapters.lightning.ReplayDataModule": "()",
    "rlbuffers.adapters.pytorch_lightning.CheckIndices": "()",
    "rlbuffers.adapters.pytorch_lightning.Collect": "()",
    "rlbuffers.adapters.pytorch_lightning.ReplayDataModule": "()",
    "rlbuffers.adapters.sb3.ArenaReplayBuffer": "() add sample size reset",
    "rlbuffers.adapters.cleanrl.ReplayBuffer": "() add sample size",
    "rlbuffers.adapters.cleanrl.PrioritizedReplayBuffer": "() add sample update_priorities",
    "rlbuffers.adapters.torchrl.ArenaReplayBuffer": (
        "() extend sample update_tensordict_priority __len__"
    ),
    "rlbuffers.adapters.minari.from_minari": "()",
    "rlbuffers.adapters.minari.to_minari": "()",
}

_SCALAR = Field((), "float32")
_INSTANCES = {
    "ReplayBuffer": lambda: ReplayBuffer(4, {"obs": _SCALAR, "action": _SCALAR}, device="cpu"),
    "Field": lambda: _SCALAR,
    "Prioritized": Prioritized,
    "LossAdjusted": LossAdjusted,
    "Hindsight": lambda: Hindsight(max),
    "Arena": lambda: Arena({"a": _SCALAR}, pin=False),
    "BadIndexError": lambda: BadIndexError("table", 5, (0,), 5),
    "Agent": Agent,
    "load_policy": lambda: load_policy(Path(__file__).parent / "format_1"),
}


def documented_names():
    """`Class.method` is looked up on the class, and `Class().attribute` on an instance."""
    lines = []
    for owner, members in DOCUMENTED.items():
        for member in members.split():
            if member == "()":
                name = owner
            else:
                name = f"{owner}().{member[1:]}" if member[0] in ".=" else f"{owner}.{member}"
            lines.append(f"{name}: {'settable' if member[0] == '=' else describe(name)}")
    return lines


def describe(name):
    """A signature without annotations, or "readable" for an attribute."""
    owner, _, attribute = name.partition("().")
    value = getattr(_instance(owner), attribute) if attribute else pkgutil.resolve_name(name)
    if attribute and not inspect.ismethod(value):
        return "readable"
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_printable(parameter.default))
        for parameter in _parameters(value)
    ]
    return str(inspect.Signature(parameters))


def fault(line):
    """How the code of today breaks a line of `documented_names`, or None."""
    name, then = line.split(": ", 1)
    try:
        now = describe(name)
        if then == "settable":
            owner, attribute = name.split("().")
            instance = _instance(owner)
            setattr(instance, attribute, getattr(instance, attribute))
    except (AttributeError, ImportError) as error:
        return f"{name}: {error}"
    fits = now == "readable" if then in ("readable", "settable") else accepts(now, then)
    return None if fits else f"{name} was {then}, and is now {now}"


def accepts(now, then):
    """Whether every call that fitted the signature `then` means the same under `now`."""
    if not now.startswith("("):
        return False
    new, old = (ast.parse(f"def f{text}: ...").body[0].args for text in (now, then))
    new_order, old_order = ([p.arg for p in a.posonlyargs + a.args] for a in (new, old))
    new_defaults, old_defaults = _defaults(new), _defaults(old)
    return (
        new_order[: len(old_order)] == old_order
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and new_defaults.keys() >= old_defaults.keys()
        and all(new_defaults[name] == value for name, value in old_defaults.items() if value)
        and all(new_defaults[name] for name in new_defaults.keys() - old_defaults.keys())
        and (old.vararg is None or (new.vararg is not None and new_order == old_order))
        and (old.kwarg is None or new.kwarg is not None)
    )


def setting_keys(*overrides):
    """The dotted keys that the command line takes, after these choices of groups."""

    def walk(node, prefix):
        for key, value in node.items():
            if not key.startswith("_"):
                yield prefix + key
                yield from walk(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        return set(walk(OmegaConf.to_container(hydra.compose("config", list(overrides))), ""))


def _instance(owner):
    return _INSTANCES[owner.rpartition(".")[2]]()


def _parameters(value):
    parameters = list(inspect.signature(value).parameters.values())
    if inspect.isclass(value) and issubclass(value, Agent):
        # An agent hands `**options` to its base class, whose keywords are documented as its own.
        for base in value.__mro__[1:]:
            if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD or base is Agent:
                break
            own = {parameter.name for parameter in parameters[:-1]}
            inherited = inspect.signature(base).parameters.values()
            parameters[-1:] = [
                p for p in inherited if p.kind >= p.KEYWORD_ONLY and p.name not in own
            ]
    return parameters


class _Name(str):
    __repr__ = str.__str__


def _printable(default):
    """A class by its name alone, since its module may move."""
    is_class = inspect.isclass(default) and default is not inspect.Parameter.empty
    return _Name(default.__name__) if is_class else default


def _defaults(arguments):
    """The source of each named parameter's default, or None where it has none."""
    positional = arguments.posonlyargs + arguments.args
    padding = [None] * (len(positional) - len(arguments.defaults))
    defaults = padding + arguments.defaults + arguments.kw_defaults
    pairs = zip(positional + arguments.kwonlyargs, defaults, strict=True)
    return {parameter.arg: default and ast.unparse(default) for parameter, default in pairs}
