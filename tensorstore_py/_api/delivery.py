"""Delivers readings as a framework's tensors: new ones, or ones that already exist."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorstore_py._api.reading import Reading, fill_arrays
from tensorstore_py._dtypes import Array
from tensorstore_py._engine.allocation import allocate
from tensorstore_py._engine.scheduler import Limits
from tensorstore_py._errors import blaming
from tensorstore_py.plugin import Backend


@dataclass(slots=True, eq=False)
class Delivery:
    reading: Reading
    backend: Backend
    device: Any = None
    tensor: Any = None
    """The tensor to fill, or once delivered the one that was made."""

    def check(self) -> None:
        with blaming(self.reading.subject):
            self.backend.check(self.reading.dtype, self.device)


def deliver(
    deliveries: Sequence[Delivery], concurrency: int | None, memory_budget: int | None
) -> None:
    default = max((each.reading.source.concurrency for each in deliveries), default=1)
    limits = Limits.of(concurrency, memory_budget, default)
    for each in deliveries:
        if each.tensor is None:
            each.check()
    for batch, transient_bytes in _batches(deliveries, limits.memory // 2):
        spare = max(limits.memory - transient_bytes, limits.memory // 2)
        _deliver_batch(batch, Limits(limits.concurrency, spare))


_Batch = list[tuple[Delivery, Array | None]]


def _batches(deliveries: Sequence[Delivery], limit: int) -> Iterator[tuple[_Batch, int]]:
    """Group deliveries so that host arrays which only pass through stay within `limit`."""
    batch: _Batch = []
    held = 0
    for each in deliveries:
        view = None if each.tensor is None else each.backend.host_view(each.tensor)
        if view is None and (each.tensor is not None or each.device is not None):
            if held and held + each.reading.nbytes > limit:
                yield batch, held
                batch, held = [], 0
            held += each.reading.nbytes
        batch.append((each, view))
    yield batch, held


def _deliver_batch(batch: _Batch, limits: Limits) -> None:
    in_place = [(each.reading, view) for each, view in batch if view is not None]
    others = [each for each, view in batch if view is None]
    arrays = allocate([(each.reading.shape, each.reading.dtype) for each in others])
    fill_arrays([*in_place, *zip((each.reading for each in others), arrays, strict=True)], limits)
    for each in reversed(others):  # an array that was copied from is let go at once
        with blaming(each.reading.subject):
            if each.tensor is None:
                each.tensor = each.backend.from_numpy(arrays.pop(), each.device)
            else:
                each.backend.assign(each.tensor, arrays.pop())


def restored(delivery: Delivery) -> Any:
    """Give a new tensor, as the variant that its own backend saved it as."""
    return as_variant(delivery, variant_of(delivery.reading, delivery.backend))


def as_variant(delivery: Delivery, variant: str | None) -> Any:
    if variant is None:
        return delivery.tensor
    with blaming(delivery.reading.subject):
        return delivery.backend.restore(delivery.tensor, variant)


def variant_of(reading: Reading, backend: Backend) -> str | None:
    """Give the stored variant, if it is this backend's and the view leaves its elements whole."""
    stored, view = reading.stored, reading.view
    if stored.variant is None or stored.backend != backend.name:
        return None
    element_ndim = backend.element_ndim(stored.variant)
    if element_ndim and reading.casts:
        return None
    for axis in range(-element_ndim, 0):
        if len(view.axes) < -axis or view.axes[axis].pick != view.stored_ndim + axis:
            return None
        pick = view.picks[view.axes[axis].pick]
        if not isinstance(pick, range) or pick != range(stored.shape[axis]):
            return None
    return stored.variant
