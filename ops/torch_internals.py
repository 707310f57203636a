"""Every private name of torch that this package uses.

torch may move any of them in any release. Each has a public fallback, which is slower or more
cautious, or else an error that names it. `moved` lists those that this torch lacks, and a test
holds that list empty.
"""

import ctypes
import inspect
import operator
import pkgutil
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.backends import cudnn
from torch.optim.adam import adam

moved: list[str] = []


def _unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"rlbuffers needs {name}, which torch {torch.__version__} does not have. "
        f"Upgrade rlbuffers, or install an earlier torch."
    )


class _Missing:
    """Stands for a name that has no fallback, and raises when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise _unsupported(self._name)

    def __getattr__(self, _: str) -> NoReturn:
        raise _unsupported(self._name)


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        moved.append(name)
        return _Missing(name) if fallback is None else fallback


def _has(name: str) -> bool:
    return not isinstance(_find(name), _Missing)


if TYPE_CHECKING:
    from torch.utils import _pytree as pytree
else:
    pytree = _find("torch.utils:_pytree")


# CUDA. The public forms build Python objects, which takes longer than a kernel launch.

current_device = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_raw_stream = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
cuda_synchronize = _find("torch:_C._cuda_synchronize", torch.cuda.synchronize)
has_cuda_context = _find(
    "torch:_C._cuda_hasPrimaryContext",
    lambda gpu: gpu == torch.cuda.current_device() or torch.cuda.memory_reserved(gpu) > 0,
)
# Keeps the GPU busy for so many cycles. Without it, the timing of a short kernel is the host's.
cuda_sleep = _find("torch.cuda:_sleep", lambda cycles: None)
# These undo what a capture that CUDA has refused leaves in the allocator. Without them, it leaks.
end_allocating_to_pool = _find("torch:_C._cuda_endAllocateToPool", lambda gpu, pool: None)
release_pool = _find("torch:_C._cuda_releasePool", lambda gpu, pool: None)


# cuDNN's settings, which the convolution reads at every call.

cudnn_enabled = _find("torch:_C._get_cudnn_enabled", lambda: cudnn.enabled)
cudnn_deterministic = _find("torch:_C._get_cudnn_deterministic", lambda: cudnn.deterministic)
cudnn_benchmark = _find("torch:_C._get_cudnn_benchmark", lambda: cudnn.benchmark)
set_cudnn_benchmark = _find(
    "torch:_C._set_cudnn_benchmark", lambda value: setattr(cudnn, "benchmark", value)
)
fp32_precision = _find(
    "torch:_C._get_fp32_precision_getter", lambda backend, op: getattr(cudnn, op).fp32_precision
)
any_autocast_enabled = _find("torch:_C._is_any_autocast_enabled", lambda: True)


# nn.Conv2d

conv2d_forward = _find("torch.nn:Conv2d._conv_forward")  # (layer, input, weight, bias)


def padding_of(layer: nn.Conv2d) -> list[int]:
    """Left, right, top and bottom, also where the layer's `padding` is "same"."""
    if not hasattr(layer, "_reversed_padding_repeated_twice"):
        raise _unsupported("Conv2d._reversed_padding_repeated_twice")
    return layer._reversed_padding_repeated_twice


# Tracers and hooks. Where torch cannot say whether one is active, the safe answer is yes.

_in_functorch = _find("torch:_C._are_functorch_transforms_active", lambda: True)
_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode_at = _find("torch:_C._get_dispatch_stack_at", lambda place: None)
_jit_tracer = _find("torch:_C._get_tracing_state", lambda: True)
_saved_tensors_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_HAS_DUAL_LEVEL = _has("torch.autograd.forward_ad:_current_level")
_HAS_EXPORT_FLAG = _has("torch.compiler:_is_exporting_flag")


def is_traced() -> bool:
    """Whether a function transform, a dispatch mode, forward AD or the JIT must see each op."""
    if _in_functorch() or _jit_tracer() is not None:
        return True
    modes = _dispatch_modes()
    if modes and not all(getattr(_dispatch_mode_at(i), "only_watches", 0) for i in range(modes)):
        return True
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In torch 2.11, the public `is_exporting()` is true in all compiled code."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(False) is not None


_function_base = _find("torch:_C._FunctionBase", object)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which `torch.func` and `setup_context` need."""
    apply = vars(_function_base).get("apply")
    return function.apply if apply is None else apply.__get__(None, function)


# Tensors and optimisers

# (base, shape, strides, offset) to a view with a version counter of its own, so that writing one
# view in place does not disturb autograd through another. Inductor's form skips the dispatcher.
independent_view = _find(
    "torch:_C._dynamo.guards._reinterpret_tensor", lambda base, *at: base.as_strided(*at).data
)


_storage_at = _find("torch:_C._construct_storage_from_data_pointer")


def alias_on(device: torch.device, pinned: Tensor) -> Tensor:
    """Contiguous pinned memory as a tensor of the GPU `device`. It does not keep it alive."""
    storage = _storage_at(pinned.data_ptr(), device, pinned.nbytes)
    return torch.empty(0, dtype=pinned.dtype, device=device).set_(storage).view(pinned.shape)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _lerp_each(targets: Sequence[Tensor], sources: Sequence[Tensor], weight: float) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, weight)


foreach_copy = _find("torch:_foreach_copy_", _copy_each)
foreach_lerp = _find("torch:_foreach_lerp_", _lerp_each)

_ADAM_READS_FOUND_INF = "found_inf" in inspect.signature(adam).parameters


def skip_step_where(optimizer: torch.optim.Optimizer, skip: Tensor) -> None:
    """Has a fused Adam's next steps do nothing if `skip` is 1.0, as it does for loss scaling.

    The decision is made on the device, so a CUDA graph can record it.
    """
    if not _ADAM_READS_FOUND_INF:
        raise _unsupported("the found_inf of fused Adam")
    optimizer.found_inf = skip  # type: ignore[attr-defined]


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """Stops the warning that a capturable optimiser is stepping outside a graph."""
    optimizer._warned_capturable_if_run_uncaptured = True


def distributions_validate() -> bool:
    """What `Distribution.set_default_validate_args` was last given."""
    return getattr(torch.distributions.Distribution, "_validate_args", True)


def dynamo_is_loaded() -> bool:
    """If not, nothing is compiled, and the seconds that loading it takes can be saved."""
    return "torch._dynamo" in sys.modules


def openmp_parallel() -> Any:
    """The call that `#pragma omp parallel` compiles to, from torch's OpenMP library; or None."""
    library = _find("torch:_C.__file__", "")
    return getattr(ctypes.CDLL(library), "GOMP_parallel", None) if library else None


# The dispatcher, for `capture`. If any part is missing, nothing is recorded.

_found_so_far = len(moved)
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
below_autograd = _find("torch:_C._AutoDispatchBelowADInplaceOrView")
set_grad_enabled = _find("torch:_C._set_grad_enabled")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
without_torch_function = _find("torch:_C.DisableTorchFunction")
storage_users = _find("torch:_C._storage_Use_Count")  # how many tensors view that `storage_id`
dict_version = _find("torch:_C._dynamo.guards.dict_version")  # another after each write
_foreach_mul = _find("torch:_foreach_mul")
GLOBAL_MODULE_HOOKS = [
    _find(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_GLOBAL_STEP_HOOKS = [
    _find(f"torch.optim.optimizer:_global_optimizer_{kind}_hooks") for kind in ("pre", "post")
]
_find("torch.nn:Module._call_impl")
_find("torch:Tensor._backward_hooks")
_find("torch:Tensor._post_accumulate_grad_hooks")
_find("torch:UntypedStorage._cdata")
_HAS_VERSION = _has("torch:Tensor._version")
_find("torch:ops.aten.add.Tensor._schema")
_find("torch:ops.aten.add.Tensor._op")
CAN_RECORD_OPERATORS = len(moved) == _found_so_far


_NO_TYPE = types.SimpleNamespace(get_attributes=dict)
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")  # the dicts of its other attributes
MODULE_CALL = ("_call_impl", "_wrapped_call_impl", "inner")  # the frames of calling a module
MODULE_CALL_READS = (
    *("forward", "_compiled_call_impl", "_forward_hooks", "_forward_pre_hooks"),
    *("_backward_hooks", "_backward_pre_hooks"),
)
# Each is a dict, or None.
hooks_of_tensor = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def settings_of_script(script: Any) -> list[tuple[nn.Module, str]]:
    """Each module within a TorchScript module, with each name under which it has a plain value."""
    return [
        (module, name)
        for module in script.modules()
        for name in ("training", *getattr(module, "_concrete_type", _NO_TYPE).get_attributes())
        if isinstance(getattr(module, name, None), int | float | str)
    ]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    return [*own, *_GLOBAL_STEP_HOOKS]


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Of floating tensors, by one kernel."""
    return list(_foreach_mul(tensors, 1))


def schema_of(operator: Any) -> Any:
    return operator._schema


def unwrapped(operator: Any) -> Any:
    """The C++ function behind an operator overload, which is quicker to call."""
    return operator._op


def version_of(tensor: Tensor) -> object:
    """Differs after the tensor was written in place. If torch cannot say, it always differs."""
    return tensor._version if _HAS_VERSION else object()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, also where they have no elements."""
    return tensor.untyped_storage()._cdata
