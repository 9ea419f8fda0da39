"""A tensor that is read only when asked, and only as far as it was indexed."""

from collections.abc import Hashable, Iterator
from typing import Any

from tensorstore_py._api.delivery import Delivery, deliver, restored, variant_of
from tensorstore_py._api.reading import Reading
from tensorstore_py._dtypes import Array, DType, Shape
from tensorstore_py._errors import IndexingError, UnsupportedError, add_context
from tensorstore_py._tree.objects import Frameworks
from tensorstore_py.plugin import Backend, TensorInfo
from tensorstore_py.plugin._registry import registry


class LazyTensor:
    """A view of a stored tensor. Indexing gives another; `realize` and `numpy` read.

    Lazy tensors come from a `Checkpoint` or from `load`. They can be pickled, used from many
    threads, and saved.
    """

    __slots__ = ("_backend", "_device", "_reading")

    def __init__(self, reading: Reading, backend: str | None, device: Any) -> None:
        self._reading = reading
        self._backend = backend
        self._device = device

    @property
    def name(self) -> str:
        return self._reading.name

    @property
    def shape(self) -> Shape:
        return self._reading.shape

    @property
    def dtype(self) -> DType:
        """The numpy dtype, whichever framework the tensor is realized into."""
        return self._reading.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self._reading.nbytes

    @property
    def chunks(self) -> Shape | None:
        """The shape of the stored tensor's tiles, if it has any."""
        return self._reading.source.chunks(self._reading.key)

    @property
    def url(self) -> str | None:
        """Where the stored tensor is as a Zarr array, if it is one."""
        return self._reading.source.tensor_url(self._reading.key)

    def __getitem__(self, index: Any) -> "LazyTensor":
        try:
            return self._derive(self._reading.viewed(self._reading.view[index]))
        except IndexingError as error:
            add_context(error, before=f"tensor {self.name!r} of shape {self.shape}: ")
            raise

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedError(f"tensor {self.name!r} has no dimensions, so it has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise UnsupportedError("a lazy tensor has no truth value; realize it, or compare with None")

    def __repr__(self) -> str:
        return f"LazyTensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"

    def realize(self, *, concurrency: int | None = None, memory_budget: int | None = None) -> Any:
        """Read the values into a tensor of the chosen framework."""
        return realize_all(self, concurrency=concurrency, memory_budget=memory_budget)[0]

    def numpy(self, *, concurrency: int | None = None, memory_budget: int | None = None) -> Array:
        """Read the values into a numpy array."""
        on_host = LazyTensor(self._reading, "numpy", None)
        array: Array = on_host.realize(concurrency=concurrency, memory_budget=memory_budget)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def _derive(self, reading: Reading) -> "LazyTensor":
        return LazyTensor(reading, self._backend, self._device)

    def _delivery(self) -> Delivery:
        return Delivery(
            self._reading, choose_backend(self._backend, self._reading.stored), self._device
        )


def choose_backend(name: str | None, stored: TensorInfo) -> Backend:
    return registry().default_backend(stored.backend) if name is None else registry().backend(name)


def realize_all(
    *tensors: LazyTensor, concurrency: int | None = None, memory_budget: int | None = None
) -> tuple[Any, ...]:
    """Read several lazy tensors under one plan, with all their requests in flight together."""
    for tensor in tensors:
        if not isinstance(tensor, LazyTensor):
            hint = "; unpack it with *" if isinstance(tensor, list | tuple) else ""
            raise UnsupportedError(f"expected lazy tensors, not a {type(tensor).__name__}{hint}")
    deliveries = [tensor._delivery() for tensor in tensors]
    deliver(deliveries, concurrency, memory_budget)
    return tuple(map(restored, deliveries))


class LazyBackend(Backend):
    """Lets lazy tensors stand in trees. Saving one streams it, a shard at a time."""

    name = "lazy"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, LazyTensor)

    def describe(self, tensor: LazyTensor) -> TensorInfo:
        stored = tensor._reading.stored
        backend = tensor._backend or stored.backend or "numpy"
        variant = stored.variant if backend == stored.backend else None
        if variant and (maker := choose_backend(None, stored)).name == backend:
            variant = variant_of(tensor._reading, maker)
        return TensorInfo(tensor.shape, tensor.dtype, backend, variant)

    def to_numpy(self, tensor: LazyTensor, box: tuple[slice, ...]) -> Array:
        part = tensor[box]
        return part.numpy(concurrency=1, memory_budget=max(16 * part.nbytes, 1))

    def from_numpy(self, array: Array, device: Any) -> Any:
        raise TypeError("lazy tensors come from checkpoints, not from arrays")

    def identity(self, tensor: LazyTensor) -> Hashable:
        reading = tensor._reading
        if reading.shape == reading.stored.shape and reading.view.is_in_stored_order():
            return id(reading.source), reading.key, reading.casts, tensor._backend
        return id(tensor)


LAZY = LazyBackend()


def frameworks() -> Frameworks:
    return Frameworks([LAZY, *registry().backends])
