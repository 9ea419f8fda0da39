"""One request for a tensor, and how a lazy tensor meets it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorstore_py import _dtypes
from tensorstore_py._api.fulfilment import Wishes
from tensorstore_py._api.lazy import LazyTensor
from tensorstore_py._api.varbuilder.hints import Init, Shard, count, index_of
from tensorstore_py._dtypes import Shape, parse_float
from tensorstore_py._errors import MismatchError, UnsupportedError, blaming
from tensorstore_py.plugin._registry import registry

ShapeLike: TypeAlias = int | Iterable[int]

DEFAULT_DTYPE = _dtypes.DTYPES["float32"]


@dataclass(frozen=True, slots=True)
class Request:
    name: str
    shape: Shape | None
    """Of the whole tensor, even where a shard is wanted. None takes any shape."""
    wishes: Wishes
    hints: Init | Shard | None = None

    @property
    def init(self) -> Init:
        return self.hints if isinstance(self.hints, Init) else Init()

    @property
    def shard(self) -> Shard:
        return self.hints if isinstance(self.hints, Shard) else Shard()

    def check_shape(self, found: Shape, holder: str) -> None:
        if self.shape is not None and self.shape != found:
            note = "" if self.shard == Shard() else "; a shard is asked for by the whole shape"
            raise MismatchError(
                f"{holder} does not fit the request",
                [f"{self.name}: it has shape {found}, and {self.shape} was asked for{note}"],
            )

    def meet(self, tensor: LazyTensor, holder: str) -> Any:
        """Check, cut, cast and read `tensor`."""
        self.check_shape(tensor.shape, holder)
        with blaming(f"tensor {self.name!r} of shape {tensor.shape}"):
            index = index_of(self.shard, tensor.shape)
        reading, wishes = tensor[index]._reading, self.wishes
        if wishes.dtype is not None and _dtypes.is_real_float(reading.dtype):
            reading = reading.cast(wishes.dtype)
        return LazyTensor(reading, wishes.backend or tensor._backend, wishes.device).realize()


def parse_wishes(dtype: object, device: Any, backend: str | None) -> Wishes:
    name = None if backend is None else registry().backend(backend).name
    return Wishes(name, device, parse_float(dtype))


def parse_shape(shape: Any) -> Shape:
    if isinstance(shape, str):
        raise UnsupportedError(f"the shape comes before the name, and got {shape!r} there")
    sides = shape if isinstance(shape, Iterable) else (shape,)
    return tuple(count(side, "each side of a shape") for side in sides)


def parse_name(name: object) -> str:
    if not isinstance(name, str):
        raise UnsupportedError(f"a tensor's name must be a string, not {name!r}")
    return name
