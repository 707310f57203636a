"""Finding the fastest plan of a pass that also gives the right answer."""

import functools
import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from rlbuffers.ops.conv import plans, store
from rlbuffers.ops.conv.geometry import Call, Pass, Problem, Shape, allocate, without_benchmark
from rlbuffers.ops.torch_internals import cuda_sleep

_MOST_CANDIDATES = 20
# The largest error allowed, as a share of the largest value: a little over one rounding. Some
# plans add up partial sums in 16 bits, and do not declare it.
_TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 7e-4, torch.float32: 1e-4}
_TF32_TOLERANCE = 2e-3
_CYCLES_A_SECOND = 3e9  # above any GPU's clock, so that a delay is never too short


def best_plan(problem: Problem, which: Pass) -> plans.AnyPlan:
    """The plan for a pass: from memory, from disk, or by trial. Raises `NoPlanError`."""
    return _best_plan(_for_pass(problem, which), which)


def stored_name(problem: Problem, which: Pass) -> str | None:
    """The name of the plan that an earlier trial chose."""
    return store.load(_plan_key(problem, which)) or None


def named_plan(problem: Problem, which: Pass, name: str) -> plans.AnyPlan | None:
    """Builds a stored plan and runs nothing. A name that cuDNN does not list is struck out."""
    # Only a plan that cuDNN lists now can be named, so no file can get past the filters.
    plan = next(plans.candidates(_for_pass(problem, which), which, named=name), None)
    if plan is None:
        store.save(_plan_key(problem, which), "")
    return plan


def _for_pass(problem: Problem, which: Pass) -> Problem:
    return problem if which == "forward pass" else problem._replace(bias=False, relu=False)


def _plan_key(problem: Problem, which: Pass) -> str:
    return f"{disk_key(_for_pass(problem, which))} {which}"


@functools.lru_cache(maxsize=1024)
def _best_plan(problem: Problem, which: Pass) -> plans.AnyPlan:
    name = stored_name(problem, which)
    plan = None if name is None else named_plan(problem, which, name)
    if plan is None:
        plan = _try_plans(problem, which)
        store.save(_plan_key(problem, which), plan.name)
    return plan


def _try_plans(problem: Problem, which: Pass) -> plans.AnyPlan:
    *read, written = problem.shapes(which)
    operands = [
        noise(shape, problem.dtype, problem.device, seed) for seed, shape in enumerate(read)
    ]
    result = allocate(written, problem.dtype, problem.device)
    tensors = [*operands, result]
    listed = (plan for plan in plans.candidates(problem, which) if _launches(plan, tensors))
    ranked: Iterable[plans.AnyPlan] = listed
    # A race can end either way, and two plans round differently: a repeatable run holds none.
    if not problem.switches.deterministic:
        field = list(itertools.islice(listed, _MOST_CANDIDATES))
        times = race([functools.partial(plan.run, tensors) for plan in field])
        ranked = itertools.chain(sorted(field, key=lambda plan: times[field.index(plan)]), listed)

    expected = _reference(problem, which, operands)
    tolerance = _TF32_TOLERANCE if problem.switches.tf32 else _TOLERANCE[problem.dtype]
    allowed = tolerance * expected.abs().max().item()
    wrong = False
    for plan in ranked:
        result.fill_(math.nan)
        plan.run(tensors)
        if (result - expected).abs_().max().item() <= allowed:
            return plan
        wrong = True
    if wrong:
        raise plans.NoPlanError(f"no cuDNN plan for the {which} is accurate enough")
    limit = "" if problem.workspace_limit is None else f" in {problem.workspace_limit:,} bytes"
    raise plans.NoPlanError(f"cuDNN has no plan that runs the {which}{limit}")


def _launches(plan: plans.AnyPlan, tensors: Sequence[Tensor]) -> bool:
    try:
        plan.run(tensors)
    except RuntimeError:  # there is no room for its workspace, or cuDNN refuses it after all
        return False
    return True


def _reference(problem: Problem, which: Pass, operands: Sequence[Tensor]) -> Tensor:
    first, second, *bias = (operand.double() for operand in operands)
    window = (problem.stride, problem.padding, problem.dilation, problem.groups)
    with without_benchmark():
        if which == "input gradient":
            return conv2d_input(problem.input, second, first, *window)
        if which == "weight gradient":
            return conv2d_weight(second, problem.weight, first, *window)
        output = torch.conv2d(first, second, bias[0].flatten() if bias else None, *window)
        return output.relu_() if problem.relu else output


def noise(
    shape: Shape, dtype: torch.dtype, device: torch.device, seed: int, *, channels_last: bool = True
) -> Tensor:
    """Trial data, drawn without touching torch's own generators."""
    tensor = allocate(shape, dtype, device, channels_last=channels_last)
    generator = torch.Generator(device).manual_seed(seed)
    if dtype.is_floating_point:
        return tensor.normal_(generator=generator)
    return tensor.random_(generator=generator)


def race(jobs: Sequence[Callable[[], object]]) -> list[float]:
    """The GPU time of each job in microseconds. Each must have run once already."""
    if not jobs:
        return []
    host = []
    for job in jobs:
        began = time.perf_counter()
        job()
        host.append(time.perf_counter() - began)
    best = [_time(job, 1, delay) for job, delay in zip(jobs, host, strict=True)]
    # One run each sorts out the hopeless. The others take turns, as the clock speed drifts.
    close = [number for number, elapsed in enumerate(best) if elapsed <= 2 * min(best) + 20]
    repeats = max(1, min(8, int(2000 / (min(best) + 1))))
    for number in close * 3:
        best[number] = min(best[number], _time(jobs[number], repeats, host[number]))
    return best


def host_time(job: Callable[[], object]) -> float:
    """The microseconds that the host takes to queue a job that has run already."""
    return 1e6 * statistics.median(timeit.repeat(job, number=1, repeat=5))


def _time(job: Callable[[], object], repeats: int, host_seconds: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # Hold the GPU back until all is queued, or the host's pace is what gets measured.
    cuda_sleep(int(min(host_seconds * repeats + 1e-4, 0.02) * _CYCLES_A_SECOND))
    start.record()
    for _ in range(repeats):
        job()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / repeats


def disk_key(subject: Problem | Call) -> str:
    """Names a finding by all that it depends on. GPUs of one model share theirs."""
    return f"{_platform(subject.device)} {subject[1:]}"


@functools.cache
def _platform(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    cudnn = plans.frontend()
    return (
        f"{gpu.name}, {gpu.multi_processor_count} SMs, torch {torch.__version__}, "
        f"cuDNN {cudnn.backend_version()}, frontend {cudnn.__version__}, with direct plans"
    )
