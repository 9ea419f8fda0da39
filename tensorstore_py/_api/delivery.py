"""Delivers readings as a framework's tensors: new ones, or ones that already exist."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorstore_py._api.reading import Reading, fill_arrays
from tensorstore_py._dtypes import Array, aligned_empty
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
        fill_arrays(
            [(each.reading, array) for each, array, _ in batch], Limits(limits.concurrency, spare)
        )
        while batch:  # each array is let go as soon as its tensor has it
            _finish(*batch.pop())


_Landing = tuple[Delivery, Array, bool]


def _batches(deliveries: Sequence[Delivery], limit: int) -> Iterator[tuple[list[_Landing], int]]:
    """Group deliveries so that host arrays which only pass through stay within `limit`."""
    batch: list[_Landing] = []
    held = 0
    for each in deliveries:
        reading, is_new = each.reading, each.tensor is None
        if is_new:
            each.tensor = each.backend.allocate(reading.shape, reading.dtype, each.device)
        view = None if each.tensor is None else each.backend.host_view(each.tensor)
        if view is None and (each.tensor is not None or each.device is not None):
            if held and held + reading.nbytes > limit:
                yield batch, held
                batch, held = [], 0
            held += reading.nbytes
        array = aligned_empty(reading.shape, reading.dtype) if view is None else view
        batch.append((each, array, view is not None))
    yield batch, held


def _finish(delivery: Delivery, array: Array, landed: bool) -> None:
    if landed:
        return
    with blaming(delivery.reading.subject):
        if delivery.tensor is None:
            delivery.tensor = delivery.backend.from_numpy(array, delivery.device)
        else:
            delivery.backend.assign(delivery.tensor, array)


def restored(delivery: Delivery) -> Any:
    """Give a new tensor, as the variant that its own backend saved it as."""
    stored, backend = delivery.reading.stored, delivery.backend
    if stored.variant is None or stored.backend != backend.name:
        return delivery.tensor
    with blaming(delivery.reading.subject):
        return backend.restore(delivery.tensor, stored.variant)
