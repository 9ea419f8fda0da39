"""torch tensors."""

import sys
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import Any

from tensorstore_py._backends import torch_shards, torch_state
from tensorstore_py._backends.memory import is_broadcast, strided_view
from tensorstore_py._backends.torch_shards import is_dtensor, local_of
from tensorstore_py._dtypes import DTYPES, Array, DType, as_bits, boxed
from tensorstore_py.plugin import Backend, Spread, Stateful, TensorInfo


@cache
def _torch() -> Any:
    return import_module("torch")


@cache
def _torch_dtypes() -> dict[DType, Any]:
    torch = _torch()
    # torch's types of under a byte are packed or mere placeholders, unlike numpy's.
    unlike = {"int2", "int4", "uint2", "uint4"}
    return {
        dtype: getattr(torch, name)
        for name, dtype in DTYPES.items()
        if name not in unlike and hasattr(torch, name)
    }


@cache
def _numpy_dtypes() -> dict[Any, DType]:
    return {theirs: ours for ours, theirs in _torch_dtypes().items()}


def _view(tensor: Any) -> Array:
    # `Tensor.numpy()` would forbid resizing the tensor for good.
    storage, dtype = tensor.untyped_storage(), _numpy_dtypes()[tensor.dtype]
    return strided_view(storage, tensor.data_ptr(), tensor.shape, tensor.stride(), dtype)


def _is_plain_memory(tensor: Any) -> bool:
    return bool(tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg())


class TorchBackend(Backend):
    name = "torch"
    aliases = ("pytorch",)

    def owns(self, cls: type) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and issubclass(cls, torch.Tensor)

    def describe(self, tensor: Any) -> TensorInfo:
        torch = _torch()
        if is_dtensor(tensor):
            torch_shards.check(tensor)
            return TensorInfo(tuple(tensor.shape), self.describe(local_of(tensor)).dtype)
        if torch.nn.parameter.is_lazy(tensor):
            raise TypeError("it belongs to a lazy module that has not run yet")
        if tensor.is_quantized:
            raise TypeError("it is quantized; store .int_repr() with its scale, or .dequantize()")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError("it is sparse or nested; store its parts, or a dense tensor")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"a {type(tensor).__name__} keeps its values elsewhere; unwrap it")
        if tensor.dtype not in _numpy_dtypes():
            raise TypeError(f"dtype {tensor.dtype} cannot be stored; view it as an integer type")
        return TensorInfo(tuple(tensor.shape), _numpy_dtypes()[tensor.dtype])

    def has_values(self, tensor: Any) -> bool:
        if is_dtensor(tensor):
            return self.has_values(local_of(tensor))
        # FSDP and ZeRO free a parameter by shrinking its storage, and leave its shape.
        sides = zip(tensor.shape, tensor.stride(), strict=True)
        reach = tensor.storage_offset() + sum((length - 1) * step for length, step in sides) + 1
        if tensor.is_meta:
            return False
        return (
            not tensor.numel() or tensor.untyped_storage().nbytes() >= reach * tensor.element_size()
        )

    def spread(self, tensor: Any) -> Spread | None:
        return torch_shards.spread(tensor) if is_dtensor(tensor) else None

    def to_numpy(self, tensor: Any, box: tuple[slice, ...]) -> Array:
        if is_dtensor(tensor):
            tensor, box = torch_shards.locate(tensor, box)
        if _is_plain_memory(tensor):
            return boxed(_view(tensor), box)
        return _view(tensor.detach()[box].cpu().resolve_conj().resolve_neg())

    def check(self, dtype: DType, device: Any) -> None:
        if dtype not in _torch_dtypes():
            raise TypeError(f"torch has no dtype {dtype}; load it with backend='numpy'")
        if device is not None:
            try:
                _torch().empty(0, device=device)
            except (RuntimeError, AssertionError, ImportError) as error:
                raise ValueError(f"torch cannot use device {device!r}: {error}") from error

    def from_numpy(self, array: Array, device: Any) -> Any:
        dtype = _torch_dtypes()[array.dtype]
        bits = array if array.dtype.kind == "c" else as_bits(array)
        return _torch().from_numpy(bits).view(dtype).to("cpu" if device is None else device)

    def host_view(self, tensor: Any) -> Array | None:
        if not _is_plain_memory(tensor):
            return None
        _torch().autograd.graph.increment_version(tensor)  # so that autograd sees the write
        return _view(tensor)

    def is_mutable(self, tensor: Any) -> bool:
        if is_dtensor(tensor):
            return False
        return self.has_values(tensor) and not is_broadcast(tensor.shape, tensor.stride())

    def assign(self, tensor: Any, array: Array) -> None:
        tensor.detach().copy_(self.from_numpy(array, None))

    def identity(self, tensor: Any) -> Hashable:
        if is_dtensor(tensor):
            return torch_shards.identity(tensor)
        if not tensor.numel() or not tensor.data_ptr():
            return id(tensor)
        place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()

    def device_of(self, tensor: Any) -> Any:
        return None if tensor.is_meta else tensor.device

    def as_type(self, tensor: Any, cls: type) -> Any:
        parameter = _torch().nn.Parameter
        if issubclass(cls, parameter):
            return parameter(
                tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex()
            )
        return tensor

    def stateful(self, value: Any) -> Stateful | None:
        torch = sys.modules.get("torch")
        return None if torch is None else torch_state.stateful(torch, value)
