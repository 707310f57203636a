"""Every private name of torch that this package uses, apart from those in `inductor.py`.

torch may move any of them in any release, so `pyproject.toml` bounds its version. Before raising
that bound, run the tests on a CUDA build too.
"""

import ctypes
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree  # noqa: F401 - the package imports it from here
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])

# CUDA. The public forms build Python objects, which takes longer than a kernel launch.


def _without_cuda(*_: Any) -> NoReturn:
    raise RuntimeError("This build of torch has no CUDA.")


current_raw_stream: Callable[..., int]
end_allocating_to_pool: Callable[..., None]
release_pool: Callable[..., None]
if torch.backends.cuda.is_built():
    current_device = torch._C._cuda_getDevice
    current_raw_stream = torch._C._cuda_getCurrentRawStream
    cuda_synchronize = torch._C._cuda_synchronize
    has_cuda_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    # These two undo what a capture that CUDA has refused leaves in the allocator.
    end_allocating_to_pool = torch._C._cuda_endAllocateToPool
    release_pool = torch._C._cuda_releasePool
else:
    current_device = current_raw_stream = cuda_synchronize = has_cuda_context = _without_cuda
    end_allocating_to_pool = release_pool = _without_cuda

cuda_sleep = torch.cuda._sleep  # keeps the GPU busy for so many cycles


# cuDNN's settings, which the convolution reads at every call.

cudnn_enabled = torch._C._get_cudnn_enabled
cudnn_deterministic = torch._C._get_cudnn_deterministic
cudnn_benchmark = torch._C._get_cudnn_benchmark
set_cudnn_benchmark = torch._C._set_cudnn_benchmark
fp32_precision = torch._C._get_fp32_precision_getter
any_autocast_enabled = torch._C._is_any_autocast_enabled


# nn.Conv2d

conv2d_forward = nn.Conv2d._conv_forward  # (layer, input, weight, bias)


def padding_of(layer: nn.Conv2d) -> list[int]:
    """The layer's padding left, right, top and bottom, also where its `padding` is "same"."""
    return layer._reversed_padding_repeated_twice


# Tracers and hooks

_in_functorch = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_dispatch_mode_at = torch._C._get_dispatch_stack_at
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # of `is_grads_batched`
_jit_tracer = torch._C._get_tracing_state
_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def is_traced() -> bool:
    """Whether a function transform, a dispatch mode, forward AD or the JIT must see each op."""
    if _in_functorch() or _jit_tracer() is not None:
        return True
    modes = _dispatch_modes()
    if modes and not all(getattr(_dispatch_mode_at(i), "only_watches", 0) for i in range(modes)):
        return True
    return forward_ad._current_level >= 0


def innermost_dispatch_mode() -> Any:
    modes = _dispatch_modes()
    return _dispatch_mode_at(modes - 1) if modes else None


def constant_in_compiled_code(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In 2.11, torch's own is true in all compiled code."""
    return torch.compiler._is_exporting_flag


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(False) is not None


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which `torch.func` and `setup_context` need."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


# Tensors and optimisers

# (base, shape, strides, offset) to a view with a version counter of its own, so that writing one
# view in place does not disturb autograd through another. Inductor's form skips the dispatcher.
independent_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

foreach_copy: Callable[..., Any] = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp_
_storage_at = torch._C._construct_storage_from_data_pointer


def alias_on(device: torch.device, pinned: Tensor) -> Tensor:
    """Contiguous pinned memory as a tensor of the GPU `device`. It does not keep it alive."""
    storage = _storage_at(pinned.data_ptr(), device, pinned.nbytes)
    return torch.empty(0, dtype=pinned.dtype, device=device).set_(storage).view(pinned.shape)


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """Stops the warning that a capturable optimiser is stepping outside a graph."""
    optimizer._warned_capturable_if_run_uncaptured = True


def distributions_validate() -> bool:
    """What `Distribution.set_default_validate_args` was last given."""
    return torch.distributions.Distribution._validate_args


def dynamo_is_loaded() -> bool:
    """Whether Dynamo is imported. If not, nothing is compiled, and importing it takes seconds."""
    return "torch._dynamo" in sys.modules


def openmp_parallel() -> Any:
    """The call that `#pragma omp parallel` compiles to, from torch's OpenMP library; or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


# The dispatcher, for `capture`

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_dispatch_modes = _disable_current_modes
set_grad_enabled = torch._C._set_grad_enabled
is_zero_tensor = Tensor._is_zerotensor
without_torch_function = torch._C.DisableTorchFunction
id_of_storage = operator.attrgetter("_cdata")
storage_users = torch._C._storage_Use_Count  # how many tensors view that `storage_id`
dict_version = torch._C._dynamo.guards.dict_version  # another after each write
GLOBAL_MODULE_HOOKS = [
    _global_forward_hooks,
    _global_forward_pre_hooks,
    _global_backward_hooks,
    _global_backward_pre_hooks,
]
_NO_TYPE = types.SimpleNamespace(get_attributes=dict)  # a traced module has no concrete type
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")  # the dicts of its other attributes
MODULE_CALL = ("_call_impl", "_wrapped_call_impl", "inner")  # the frames of calling a module
MODULE_CALL_READS = (
    *("forward", "_compiled_call_impl", "_forward_hooks", "_forward_pre_hooks"),
    *("_backward_hooks", "_backward_pre_hooks"),
)
# Each is a dict, or None.
hooks_of_tensor = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def settings_of_script(script: Any) -> list[tuple[nn.Module, str]]:
    """Each module within a TorchScript module, with each name of a plain value or a tensor."""
    return [
        (module, name)
        for module in script.modules()
        for name in ("training", *getattr(module, "_concrete_type", _NO_TYPE).get_attributes())
        if isinstance(getattr(module, name, None), int | float | str | Tensor)
    ]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Copies floating tensors with one kernel."""
    return list(torch._foreach_mul(tensors, 1))


def schema_of(operator: Any) -> Any:
    return operator._schema


def unwrapped(operator: Any) -> Any:
    """The C++ function behind an operator overload, which is quicker to call."""
    return operator._op


def version_of(tensor: Tensor) -> int:
    """A count that each write in place raises."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for tensors that share memory, also where they have no elements."""
    return tensor.untyped_storage()._cdata
