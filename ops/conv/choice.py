"""Which route a call takes, and when it is worth stopping to find out.

A call has two. A captured or compiled call takes the one with less GPU time. An eager call also
pays for each launch on the host, where cuDNN's route takes several times as long as torch's.
"""

import functools
import importlib.util
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch

from rlbuffers.ops.conv import plans, store, tuning
from rlbuffers.ops.conv.geometry import Call, Options, Pass, Shape, lower
from rlbuffers.ops.conv.routes import CudnnRoute, Route, TorchRoute, UntimedTorchRoute
from rlbuffers.ops.eager import HAS_TRITON, is_capturing, triton_obstacle

V = TypeVar("V")

_MOST_ENTRIES = 1024
_FREE_SHAPES = 12
_FIRST_WAIT = 256
# A tie goes to torch, whose calls cost the host less.
_MARGIN = 0.98
# Within a step, and under autograd, a route costs the host this many times what it does in a loop.
_HOST_FACTOR = 4
# Indices in cuDNN's kernels and pixel numbers in ours have 32 bits, with room for a last stride.
_MOST_ELEMENTS = 2**31 - 2**22

MISSING: str | None = None
if importlib.util.find_spec("cudnn") is None:
    MISSING = "nvidia-cudnn-frontend is not installed (it comes with rlbuffers[cudnn])"
elif not HAS_TRITON:
    MISSING = "Triton is not installed"


class _Budget:
    """Admits a layer's first shapes at once, and later ones ever more rarely.

    After a wait, the shape that happens to come next is admitted, which favours the common ones.
    It counts calls and not seconds, so that a repeated run makes the same choices.
    """

    def __init__(self) -> None:
        self._admitted: set[Shape] = set()
        self._refused = 0

    def admits(self, shape: Shape) -> bool:
        extra = len(self._admitted) - _FREE_SHAPES
        if shape not in self._admitted and extra >= 0:
            self._refused += 1
            if self._refused <= _FIRST_WAIT << extra:
                return False
            self._refused = 0
        self._admitted.add(shape)
        return True


class _Choice(NamedTuple):
    eager: Route
    in_graphs: Callable[[], Route]  # for a captured or compiled call; built when first needed

    @classmethod
    def always(cls, route: Route) -> "_Choice":
        return cls(route, lambda: route)


class _Times(NamedTuple):
    """Microseconds for a call: both routes on the GPU, and cuDNN's route on the host."""

    ours: float
    theirs: float
    host: float


class Shortcut(NamedTuple):
    """All that an eager call needs once it has been checked, and has settled on torch's ops."""

    options: Options
    description: str
    tunable: bool  # whether another route could serve, as in a capture


_choices: OrderedDict[Hashable, _Choice] = OrderedDict()
_budgets: OrderedDict[Hashable, _Budget] = OrderedDict()
shortcuts: OrderedDict[Hashable, Shortcut] = OrderedDict()
_lock = threading.RLock()


def route_for(call: Call, *, compiled: bool) -> Route:
    """The route for a call on the current device. The first sight of a shape may tune it."""
    choice = _choices.get(call) or _choose(call)
    return choice.in_graphs() if compiled or is_capturing(call.device) else choice.eager


def add_shortcut(signature: Hashable, shortcut: Shortcut) -> None:
    with _lock:
        _remember(shortcuts, signature, shortcut)


def _choose(call: Call) -> _Choice:
    reason = _obstacle(call)
    if reason is not None:
        return _Choice.always(TorchRoute(call, reason, settled=True))
    if is_capturing(call.device):
        reason = "this shape was first met during graph capture, where plans cannot be tried"
        return _Choice.always(UntimedTorchRoute(call, reason))
    with _lock:
        layer = (call.device, call.weight, call.bias, call.options, call.switches)
        budget = _budgets.get(layer) or _remember(_budgets, layer, _Budget())
        if not budget.admits(call.input.shape):
            reason = "this layer has met many shapes, so this one is not tuned yet"
            return _Choice.always(TorchRoute(call, reason))
        try:
            choice = _tune(call)
        except (plans.NoPlanError, torch.OutOfMemoryError) as refusal:
            choice = _Choice.always(_after_refusal(call, refusal))
        if len(_choices) >= _MOST_ENTRIES:
            shortcuts.clear()  # or the call whose choice is dropped would never be tuned again
        return _remember(_choices, call, choice)


def _after_refusal(call: Call, refusal: Exception) -> TorchRoute:
    reason = str(refusal)
    if isinstance(refusal, torch.OutOfMemoryError):
        reason = "there was not enough free memory to try cuDNN's plans"
    return TorchRoute(call, reason, settled=True)


def _remember(cache: OrderedDict[Hashable, V], key: Hashable, value: V) -> V:
    cache[key] = value
    if len(cache) > _MOST_ENTRIES:
        cache.popitem(last=False)
    return value


def _obstacle(call: Call) -> str | None:
    if not call.switches.enabled:
        return "torch.backends.cudnn.enabled is False"
    problem, _, _ = lower(call)
    sizes = [math.prod(shape) for shape in (call.input.shape, *problem.shapes("forward pass"))]
    if min(sizes) == 0:
        return "the input is empty"
    if max(sizes) > _MOST_ELEMENTS:
        return f"a tensor of {max(sizes):,} elements is too large for 32-bit indices"
    return _broken_install()


@functools.cache
def _broken_install() -> str | None:
    if torch.version.hip or not torch.backends.cudnn.is_available():
        return "this build of torch has no cuDNN"
    torch.backends.cudnn.version()  # loads torch's own libcudnn, for the frontend to find
    try:
        plans.frontend().backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"nvidia-cudnn-frontend does not load ({error})"
    return None


def _tune(call: Call) -> _Choice:
    # torch's convolution takes what workspace it likes, and a race can end either way.
    limit = call.options.workspace_limit
    if call.switches.deterministic:
        reason = "deterministic, so the first accurate plans in cuDNN's order"
        if limit is None:
            return _only_in_graphs(call, reason, "deterministic, so nothing is timed")
        return _Choice.always(_cudnn_route(call, reason))
    if limit is not None:
        reason = f"the fastest plans within {limit:,} bytes of workspace"
        return _Choice.always(_cudnn_route(call, reason))

    ours, theirs, host = _times(call)
    work = "forward and backward" if any(call.needs) else "forward"
    against = f"{theirs:.1f} us {work}, against {ours:.1f} us for cuDNN's best plans"
    if ours >= _MARGIN * theirs:
        return _Choice.always(TorchRoute(call, against, settled=True))
    reason = f"{ours:.1f} us {work}, against {theirs:.1f} us for torch"
    # A layer cannot tell whether the host or the GPU sets the pace of the step around it. So
    # cuDNN's route must save the GPU more time than it costs the host.
    if ours + _HOST_FACTOR * host < _MARGIN * theirs:
        return _Choice.always(_cudnn_route(call, reason))
    return _only_in_graphs(call, reason, f"{against}, which take {host:.0f} us to launch")


def _only_in_graphs(call: Call, reason: str, eager_reason: str) -> _Choice:
    """torch's route for eager calls, and cuDNN's for the others.

    Stored plans are built only when needed: that is slow, and many programs never capture.
    """
    eager = TorchRoute(call, f"{eager_reason}; captured or compiled, cuDNN runs", settled=True)
    problem, _, _ = lower(call)
    names = {which: name for which in _passes(call) if (name := tuning.stored_name(problem, which))}
    if len(names) < len(_passes(call)):
        route = _cudnn_route(call, reason)
        return _Choice(eager, lambda: route)
    plans.prepare_for_capture(call.device)

    @functools.cache
    def build() -> Route:
        try:
            with _lock:
                return _cudnn_route(call, reason, names if is_capturing(call.device) else None)
        except (plans.NoPlanError, torch.OutOfMemoryError) as refusal:
            return _after_refusal(call, refusal)

    return _Choice(eager, build)


def _passes(call: Call) -> list[Pass]:
    passes: list[Pass] = ["forward pass"]
    passes += ["input gradient"] if call.needs[0] else []
    passes += ["weight gradient"] if call.needs[1] else []
    return passes


@torch.no_grad()
def _cudnn_route(call: Call, reason: str, names: dict[Pass, str] | None = None) -> CudnnRoute:
    """The route on the best plans. Given their `names`, it tries none, so a capture can go on."""
    obstacle = triton_obstacle()
    if obstacle is not None:
        raise plans.NoPlanError(obstacle)
    problem, _, _ = lower(call)
    chosen = {}
    for which in _passes(call):
        if names is None:
            chosen[which] = tuning.best_plan(problem, which)
        elif plan := tuning.named_plan(problem, which, names[which]):
            chosen[which] = plan
        else:
            raise plans.NoPlanError(f"cuDNN does not list the stored plan for the {which}")
    return CudnnRoute(call, chosen, reason)


def _times(call: Call) -> _Times:
    key = f"{tuning.disk_key(call)} benchmark={torch.backends.cudnn.benchmark}"
    try:
        return _Times(*map(float, (store.load(key) or "").split()))
    except (TypeError, ValueError):  # the entry is missing or damaged
        times = _race(_cudnn_route(call, ""), TorchRoute(call, ""))
    store.save(key, " ".join(map(str, times)))
    return times


@torch.no_grad()
def _race(ours: CudnnRoute, theirs: TorchRoute) -> _Times:
    """Times the whole call both ways, with every cast and change of layout that it needs."""
    call = ours.call
    input, weight = (
        tuning.noise(like.shape, like.dtype, call.device, seed, channels_last=like.channels_last)
        for seed, like in enumerate((call.input, call.weight))
    )
    bias = None if call.bias is None else weight.new_zeros(weight.shape[0], dtype=call.bias)

    def run(route: Route) -> None:
        output, kept = route.forward(input, weight, bias)
        if any(call.needs):
            route.backward(output, kept)

    run(ours)
    run(theirs)
    jobs = [functools.partial(run, ours), functools.partial(run, theirs)]
    first, second = tuning.race(jobs)
    return _Times(first, second, tuning.host_time(jobs[0]))
