"""What tests need to watch a GPU."""

import torch
from torch.profiler import ProfilerActivity, profile, record_function


def keep_busy(milliseconds):
    """Queues a slow kernel, so that later work waits behind it."""
    torch.cuda._sleep(int(milliseconds * 2e6))


def capture(function):
    """A graph of `function`, and what it returned. Nothing is run first."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def profiled(function):
    """The host-to-device copies of one call, and the calls in it that wait for the GPU."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        with record_function("under_test"):
            function()
        torch.cuda.synchronize()
    events = profiler.events()
    span = next(
        e.time_range for e in events if e.name == "under_test" and e.device_type.name == "CPU"
    )
    inside = [e.name for e in events if span.start <= e.time_range.start <= span.end]
    assert any(e.device_type.name == "CUDA" for e in events), "the profiler saw no GPU work"
    copies = sum("Memcpy HtoD" in event.name for event in events)
    return copies, [name for name in inside if "Synchronize" in name or name == "cudaMemcpy"]


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096
