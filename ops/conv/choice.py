"""Which route a call takes, and when it is worth stopping to find out."""

import functools
import importlib.util
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

import torch

from rlbuffers.ops.conv import plans, store, tuning
from rlbuffers.ops.conv.geometry import Call, Pass, Shape, lower
from rlbuffers.ops.conv.routes import CudnnRoute, Route, TorchRoute, UntimedTorchRoute
from rlbuffers.ops.eager import HAS_TRITON

V = TypeVar("V")

_MOST_ENTRIES = 1024
_FREE_SHAPES = 12
_FIRST_WAIT = 256
# A tie goes to torch, whose calls cost the host less.
_MARGIN = 0.98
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


_routes: OrderedDict[Hashable, Route] = OrderedDict()
_budgets: OrderedDict[Hashable, _Budget] = OrderedDict()
_lock = threading.RLock()


def route_for(call: Call) -> Route:
    """The route for a call on the current device. The first sight of a shape may tune it."""
    route = _routes.get(call)
    if route is not None:
        return route
    reason = _obstacle(call)
    if reason is not None:
        return TorchRoute(call, reason)
    if _capturing():
        reason = "this shape was first met during graph capture, where plans cannot be tried"
        return UntimedTorchRoute(call, reason)
    with _lock:
        layer = (call.device, call.weight, call.bias, call.options, call.switches)
        budget = _budgets.get(layer) or _remember(_budgets, layer, _Budget())
        if not budget.admits(call.input.shape):
            return TorchRoute(call, "this layer has met many shapes, so this one is not tuned yet")
        with torch.no_grad():
            try:
                route = _tune(call)
            except plans.NoPlanError as refusal:
                route = TorchRoute(call, str(refusal))
            except torch.OutOfMemoryError:
                route = TorchRoute(call, "there was not enough free memory to try cuDNN's plans")
        return _remember(_routes, call, route)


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


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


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


def _tune(call: Call) -> Route:
    problem, _, _ = lower(call)
    # torch's convolution takes what workspace it likes, and a race can end either way.
    unraced = None
    if call.switches.deterministic:
        unraced = "deterministic, so the first accurate plans in cuDNN's order"
    elif call.options.workspace_limit is not None:
        unraced = f"the fastest plans within {call.options.workspace_limit:,} bytes of workspace"
    key = f"{tuning.disk_key(call)} benchmark={torch.backends.cudnn.benchmark}"
    times = None if unraced else _parse_times(store.load(key))
    if times is None or times[0] < _MARGIN * times[1]:
        passes: list[Pass] = ["forward pass"]
        passes += ["input gradient"] if call.needs[0] else []
        passes += ["weight gradient"] if call.needs[1] else []
        chosen = {which: tuning.best_plan(problem, which) for which in passes}
        if unraced:
            return CudnnRoute(call, chosen, unraced)
        if times is None:
            times = _race(CudnnRoute(call, chosen, ""), TorchRoute(call, ""))
            store.save(key, f"{times[0]} {times[1]}")
    ours, theirs = times
    work = "forward and backward" if any(call.needs) else "forward"
    if ours < _MARGIN * theirs:
        return CudnnRoute(call, chosen, f"{ours:.1f} us {work}, against {theirs:.1f} us for torch")
    return TorchRoute(call, f"{theirs:.1f} us {work}, against {ours:.1f} us for cuDNN's best plans")


def _parse_times(entry: str | None) -> tuple[float, float] | None:
    try:
        ours, theirs = map(float, (entry or "").split())
    except ValueError:
        return None
    return ours, theirs


def _race(ours: CudnnRoute, theirs: TorchRoute) -> tuple[float, float]:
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
    first, second = tuning.race([functools.partial(run, ours), functools.partial(run, theirs)])
    return first, second
