"""A pretend GPU. Its tensors compute on the CPU, but obey CUDA's rules about devices and NCCL's about tensors.

It finds misplaced tensors, and counts what a real device would be slowed by. It has no kernels, streams or mixed
precision. ``install`` cannot be undone, so call it in a process of its own, as ``processes.py`` does.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import mmengine.dist.dist
import torch
import torch.distributed as dist
from mmengine.structures import instance_data
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from mmconsistent.engine import distributed

KIND, HOST = "pretend", torch.device("cpu")
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend") and not torch.cuda.is_available()
LARGEST_STAGED_COPY = 2**16  # bytes; CUDA may wait before it uploads more than this from memory that is not pinned

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs a value, or a size that depends on values.
_READS = {"_local_scalar_dense", "equal", "allclose", "_linalg_check_errors", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave", "nms"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_TAKE_HOST_TENSORS = ("_fused_", "_has_compatible_shallow_copy_type")
_FLOATS_ONLY = {"mm", "bmm", "addmm", "mv", "dot", "convolution"}


@dataclass
class Tally:
    waits: Counter = field(default_factory=Counter)  # by the line that made the host wait for the device
    launches: Counter = field(default_factory=Counter)  # by operation; views and allocations launch nothing
    on_host: int = 0  # operations on the host's own tensors


_tallies = []


@contextmanager
def counting():
    _tallies.append(Tally())
    try:
        yield _tallies[-1]
    finally:
        _tallies.pop()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device(), **layout)
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    # With these two, moving a module keeps its parameters' identity, as on a GPU.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["on_host"])

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def __setitem__(self, index, value):
        is_number = isinstance(value, int | float)  # which torch uploads, for CUDA alone
        super().__setitem__(index, torch.tensor(value, dtype=self.dtype) if is_number else value)

    def __repr__(self):
        return f"DeviceTensor({self.on_host!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return DeviceTensor, (self.on_host,)  # like a CUDA tensor, it opens only where there is such a device

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


@cache
def device():
    return torch.device(KIND, 0)


def install():
    """From now on, this process trains and predicts on the pretend device."""
    backend_registration._setup_privateuseone_for_python_backend(KIND)
    _complete_backend()
    _teach_libraries()
    for name in ("all_reduce", "all_gather", "broadcast"):
        setattr(dist, name, partial(_as_nccl, getattr(dist, name)))
    dist.barrier = lambda *_, **__: dist.all_gather_object([None] * dist.get_world_size(), None)
    real = distributed.current_device
    for name, module in list(sys.modules.items()):
        if name.startswith(("mmconsistent", "benchmarks")) and vars(module).get("current_device") is real:
            module.current_device = device
    _EveryOperation().__enter__()


def _complete_backend():
    backend = getattr(torch, KIND)
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend.get_rng_state = backend.set_rng_state = lambda *_: None  # it draws from the host's generator
    backend.library = torch.library.Library("_", "IMPL")
    backend.library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) is seen as the copy that it is
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = _pinned
    torch.nn.functional.scaled_dot_product_attention = _attention


def _teach_libraries():
    """Where they list the kinds of tensor or device that they know."""
    instance_data.IndexType = SimpleNamespace(__args__=(*instance_data.IndexType.__args__, DeviceTensor))
    mmengine.dist.dist.get_comm_device = lambda group=None: device()
    mmengine.dist.dist.cast_data_device = lambda data, to, out=None: data.to(to) if out is None else out.copy_(data)
    for known in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        known.append(DeviceTensor)
    for name in [name for name in vars(optimizer.Optimizer) if "health_check" in name]:  # they ask for a stream
        setattr(optimizer.Optimizer, name, lambda _: None)


def _pinned(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    pinned = tensor.detach()
    pinned.was_pinned = True
    return pinned


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **settings):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **settings)[0]


def _as_nccl(collective, *args, **kwargs):
    if not all(isinstance(tensor, DeviceTensor) and tensor.is_contiguous() for tensor in _tensors(args)):
        raise RuntimeError(f"{collective.__name__}: NCCL takes only contiguous tensors on the device")
    for tally in _tallies:
        tally.launches[collective.__name__] += 1
    return collective(*_unwrapped(args), **kwargs)


class _EveryOperation(TorchDispatchMode):
    """Also those that make a tensor on the device from nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _dispatch(operation, args, kwargs):
    name, tensors = operation.overloadpacket.__name__, _tensors((*args, *kwargs.values()))
    hosted = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    uses_device, target = len(hosted) < len(tensors), kwargs.get("device")
    ends_on_device = uses_device if target is None else target.type == KIND
    has_kernel = not operation.is_view and name not in _NO_KERNEL
    if not uses_device and not ends_on_device:
        for tally in _tallies:
            tally.on_host += has_kernel
        return operation(*args, **kwargs)

    _check_rules(operation, name, args, kwargs, hosted)
    for tally in _tallies if has_kernel else ():
        tally.launches[name] += _launches(name, args)
        if _waits(name, args, kwargs, hosted, ends_on_device):
            tally.waits[f"{_calling_line()} {name}"] += 1

    options = {key: HOST if key == "device" else _unwrapped(value) for key, value in kwargs.items()}
    result = operation(*_unwrapped(args), **options)
    if torch.Tag.inplace_view in operation.tags:
        args[0].data = DeviceTensor(args[0].on_host)
    changed = {id(_unwrapped(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}
    return _wrapped(result, changed) if ends_on_device else result


def _check_rules(operation, name, args, kwargs, hosted):
    if name in _INDEXING:  # a device's tensor takes indices from the host, but not the other way round
        misplaced = not isinstance(args[0], DeviceTensor) or any(t.is_cpu and t.ndim for t in args[2:3])
    elif not hosted or name in _COPIES or name.startswith(_TAKE_HOST_TENSORS):
        misplaced = False
    else:  # arithmetic may read a single number from the host
        is_written = operation._schema.is_mutable and args[0] is hosted[0]
        misplaced = is_written or name in ("stack", "cat") or any(tensor.ndim for tensor in hosted)
    if misplaced:
        raise RuntimeError(f"{operation}: Expected all tensors to be on the same device, but found {device()} and cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation}: Expected a '{KIND}' device type for generator but found 'cpu'")
    if name in _FLOATS_ONLY and not args[0].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented on CUDA for {args[0].dtype}")


def _waits(name, args, kwargs, hosted, ends_on_device):
    if name in _COPIES:
        crosses = (hosted or not ends_on_device) and any(tensor.numel() for tensor in _tensors(args))
        is_staged = all(hasattr(tensor, "was_pinned") or tensor.nbytes <= LARGEST_STAGED_COPY for tensor in hosted)
        return crosses and not (is_staged and (kwargs.get("non_blocking") or args[2:] == (True,)))
    if name in _INDEXING:
        masks = [index for index in _tensors(args[1]) if index.dtype == torch.bool]
        fills_a_mask = len(masks) == len(_tensors(args[1])) == 1 and len(args) > 2 and args[2].is_cpu
        return not fills_a_mask and bool(masks or hosted)
    return name in _READS and "output_size" not in kwargs


def _launches(name, args):
    """CUDA fuses an operation on lists only if their tensors have one type and, pair by pair, one layout."""
    if not name.startswith("_foreach_"):
        return 1
    lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], torch.Tensor)]
    layouts = {tuple(_layout(tensor) for tensor in tensors) for tensors in lists}
    return 1 if len(layouts) == len({tensor.dtype for tensor in args[0]}) == 1 else len(args[0])


def _layout(tensor):
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _calling_line():
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ or frame.f_globals.get("__name__", "").split(".")[0] == "torch":
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


# These three are what torch's pytree does, at a tenth of the cost.


def _tensors(values):
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _unwrapped(value):
    if type(value) in (list, tuple):
        return [_unwrapped(item) for item in value]
    return value.on_host if isinstance(value, DeviceTensor) else value


def _wrapped(value, changed):
    if isinstance(value, torch.Tensor):
        return changed[id(value)] if id(value) in changed else DeviceTensor(value)
    return type(value)(_wrapped(item, changed) for item in value) if isinstance(value, list | tuple) else value
