"""A stand-in for the cuDNN frontend, so that the code around it runs without a GPU.

Like the real one it is given bare addresses, trusts the descriptors, and lists bad plans too.
"""

import ctypes
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

NOTES = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC", "TENSOR_CORE")


@dataclass
class Engine:
    name: str
    microseconds: float = 10
    workspace: int = 0
    notes: tuple = ()
    error: float = 0
    builds: bool = True
    launches: bool = True


class Frontend:
    __version__ = "stand-in"
    cudnnGraphNotSupportedError = type("cudnnGraphNotSupportedError", (Exception,), {})
    data_type = SimpleNamespace(FLOAT=torch.float32, HALF=torch.float16, BFLOAT16=torch.bfloat16)
    numerical_note = SimpleNamespace(**{name: name for name in NOTES})
    behavior_note = SimpleNamespace(RUNTIME_COMPILATION="RUNTIME_COMPILATION")
    heur_mode = SimpleNamespace(A="A", FALLBACK="FALLBACK")

    def __init__(self):
        self.engines = [Engine("plain", workspace=48)]
        self.torch_microseconds = 1000
        self.host_microseconds = 0
        self.graphs = 0
        self.capturing = False
        self.launched = []
        self.timings = 0

    def pygraph(self, **_):
        self.graphs += 1
        return Graph(self)

    def set_stream(self, handle, stream):
        pass

    def time(self, job, repeats, host_seconds):
        self.timings += 1
        before = len(self.launched)
        job()
        ran = self.launched[before:]
        return sum(engine.microseconds for engine in ran) if ran else self.torch_microseconds


class Node:
    def __init__(self, compute=None, **fields):
        self.compute = compute
        self.__dict__.update(fields)

    def __getattr__(self, setter):
        if not setter.startswith("set_"):
            raise AttributeError(setter)
        return lambda value: setattr(self, setter.removeprefix("set_"), value)

    def memory(self, addresses):
        raw = ctypes.c_uint8 * (math.prod(self.dim) * self.data_type.itemsize)
        flat = torch.frombuffer(raw.from_address(addresses[self.uid]), dtype=self.data_type)
        return flat.as_strided(self.dim, self.stride)

    def value(self, addresses):
        return self.compute(addresses) if self.compute else self.memory(addresses).double()


class Graph:
    biased = False

    def __init__(self, frontend):
        self.frontend, self.barred, self.built = frontend, set(), set()

    def tensor(self, **fields):
        return Node(**fields)

    def _node(self, function, *inputs):
        self.last = Node(lambda at: function(*(node.value(at) for node in inputs)))
        return self.last

    def conv_fprop(self, image, weight, **window):
        groups = image.dim[1] // weight.dim[1]
        return self._node(lambda x, w: torch.conv2d(x, w, groups=groups, **window), image, weight)

    def conv_dgrad(self, loss, filter, **window):
        def compute(grad, weight):
            groups = self.last.dim[1] // weight.shape[1]
            return torch.nn.grad.conv2d_input(self.last.dim, weight, grad, groups=groups, **window)

        return self._node(compute, loss, filter)

    def conv_wgrad(self, image, loss, **window):
        def compute(input, grad):
            groups = input.shape[1] // self.last.dim[1]
            return torch.nn.grad.conv2d_weight(input, self.last.dim, grad, groups=groups, **window)

        return self._node(compute, image, loss)

    def bias(self, input, bias):
        self.biased = True
        return self._node(torch.add, input, bias)

    def relu(self, input):
        if not self.biased:  # the real one has only plans that it compiles at run time
            self.frontend.engines = []
        return self._node(torch.relu, input)

    def validate(self):
        pass

    build_operation_graph = validate

    def create_execution_plans(self, modes):
        self.engines = list(self.frontend.engines)
        if not self.engines:
            raise self.frontend.cudnnGraphNotSupportedError("No valid engine configs\nmore")

    def deselect_numeric_notes(self, notes):
        self.barred.update(notes)

    deselect_behavior_notes = deselect_numeric_notes

    def get_execution_plan_count(self):
        return len(self.engines)

    def get_plan_name_at_index(self, index):
        return self.engines[index].name

    def get_workspace_size_plan_at_index(self, index):
        return self.engines[index].workspace

    def build_plan_at_index(self, index):
        engine = self.engines[index]
        if not engine.builds or self.barred.intersection(engine.notes):
            raise self.frontend.cudnnGraphNotSupportedError("Deselecting execution plan")
        self.built.add(index)

    def execute_plan_at_index(self, addresses, workspace, index, handle):
        engine = self.engines[index]
        assert index in self.built
        if not engine.launches:
            raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
        ctypes.memset(workspace, 0xFF, engine.workspace)
        self.last.memory(addresses).copy_(self.last.value(addresses) * (1 + engine.error))
        self.frontend.launched.append(engine)
