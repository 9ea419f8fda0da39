"""Delivers readings as a framework's tensors: new ones, or ones that already exist."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tensorstore_py._api.progress import Progress, meter_for
from tensorstore_py._api.reading import Reading, fill_arrays
from tensorstore_py._api.uploads import upload
from tensorstore_py._dtypes import Array
from tensorstore_py._engine.allocation import allocate
from tensorstore_py._engine.scheduler import Limits
from tensorstore_py._errors import blaming
from tensorstore_py.plugin import Backend, TensorInfo, Uploader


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

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.reading.shape, self.reading.dtype)

    def parts(self) -> "list[Delivery] | None":
        """Give deliveries of just what this process holds, if the tensor is sharded."""
        reading, backend = self.reading, self.backend
        if self.tensor is not None:
            local = backend.local_parts(self.tensor)
            if local is None:
                return None
            return [Delivery(reading.boxed(box), backend, tensor=part) for box, part in local]
        if self.device is None:
            return None
        with blaming(reading.subject):
            pieces = backend.pieces(self.info, self.device)
        if pieces is None:
            return None
        return [Delivery(reading.boxed(box), backend, device) for box, device in pieces]


def deliver(
    deliveries: Sequence[Delivery],
    concurrency: int | None,
    memory_budget: int | None,
    progress: Progress = None,
) -> None:
    default = max((each.reading.source.concurrency for each in deliveries), default=1)
    limits = Limits.of(concurrency, memory_budget, default, meter_for(progress, "loading"))
    kinds = {
        (id(d.backend), d.reading.dtype, id(d.device)): d
        for d in reversed(deliveries)
        if d.tensor is None
    }
    for each in reversed(kinds.values()):
        each.check()
    sharded = {each: parts for each in deliveries if (parts := each.parts()) is not None}
    plain = [part for each in deliveries for part in sharded.get(each, (each,))]
    with closing(limits.meter):
        limits.meter.expect(sum(each.reading.stored_nbytes for each in plain))
        for batch, transient_bytes in _batches(_streamed_out(plain, limits), limits.memory // 2):
            spare = max(limits.memory - transient_bytes, limits.memory // 2)
            _deliver_batch(batch, limits.with_memory(spare))
        limits.meter.catch_up()
    for each, parts in sharded.items():
        if each.tensor is None:
            pieces = [part.tensor for part in parts]
            with blaming(each.reading.subject):
                each.tensor = each.backend.assemble(each.info, each.device, pieces)


def _streamed_out(deliveries: Sequence[Delivery], limits: Limits) -> list[Delivery]:
    """Deliver to the devices that take tensors bit by bit. Give the deliveries that are left."""
    by_place: dict[tuple[str, str], tuple[Uploader | None, list[Delivery]]] = {}
    left = []
    for each in deliveries:
        device = each.device if each.tensor is None else each.backend.device_of(each.tensor)
        if device is None:
            left.append(each)
            continue
        if (place := (each.backend.name, repr(device))) not in by_place:
            by_place[place] = each.backend.uploader(device), []
        by_place[place][1].append(each)
    for uploader, group in by_place.values():
        if uploader is None:
            left += group
            continue
        for each in group:
            if each.tensor is None:
                each.tensor = uploader.empty(each.reading.shape, each.reading.dtype)
            each.backend.settle(each.tensor)  # even new memory may have work queued on it
        upload(uploader, [(each.reading, each.tensor) for each in group], limits)
    return left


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
