"""Makes the new tensors that a load has ordered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorstore_py import _dtypes
from tensorstore_py._api.delivery import Delivery, restored
from tensorstore_py._api.lazy import LAZY, LazyTensor, choose_backend
from tensorstore_py._api.reading import Reading
from tensorstore_py._dtypes import DType
from tensorstore_py._tree.ledger import Ledger, Order
from tensorstore_py._tree.nodes import dotted
from tensorstore_py.plugin import Source


@dataclass(frozen=True, slots=True)
class Wishes:
    """What the caller asked of tensors in general."""

    backend: str | None = None
    device: Any = None
    dtype: DType | None = None


class Fulfilment:
    """Meets orders with new tensors. Tied orders get the same one."""

    def __init__(
        self, source: Source, orders: Sequence[Order], wishes: Wishes, ledger: Ledger
    ) -> None:
        self._source = source
        self._wishes = wishes
        self._ledger = ledger
        self._shared: dict[tuple[Any, ...], Delivery] = {}
        self._orders = [(order, self._delivery(order)) for order in orders]

    @property
    def deliveries(self) -> list[Delivery]:
        return [each for each in self._shared.values() if each.backend is not LAZY]

    def hand_out(self) -> None:
        results: dict[tuple[Delivery, type | None], Any] = {}
        for order, delivery in self._orders:
            if (delivery, order.cls) not in results:
                results[delivery, order.cls] = self._result(delivery, order.cls)
            order.result = results[delivery, order.cls]

    def _result(self, delivery: Delivery, cls: type | None) -> Any:
        if delivery.backend is LAZY:
            return LazyTensor(delivery.reading, self._wishes.backend, self._wishes.device)
        tensor = restored(delivery)
        return tensor if cls is None else delivery.backend.as_type(tensor, cls)

    def _delivery(self, order: Order) -> Delivery:
        wishes = self._wishes
        reading = Reading.whole(self._source, order.key, dotted(order.path))
        if wishes.dtype is not None and _dtypes.is_real_float(reading.dtype):
            reading = reading.cast(wishes.dtype)
        backend = order.backend or choose_backend(wishes.backend, reading.stored)
        # A mixed tree may go to a device that its numpy arrays, such as a random state, cannot.
        stays_on_host = (
            backend.name == "numpy"
            and (order.backend or reading.stored.backend == "numpy")
            and wishes.backend != "numpy"
        )
        device = None if stays_on_host else wishes.device
        if order.template is not None:
            device = backend.device_of(order.template) if device is None else device
            reading = self._as_template(reading, order, backend.describe(order.template).dtype)
        identity = order.key, backend.name, reading.dtype, repr(device)
        return self._shared.setdefault(identity, Delivery(reading, backend, device))

    def _as_template(self, reading: Reading, order: Order, wanted: DType) -> Reading:
        wanted = wanted if wanted.isnative else wanted.newbyteorder("=")
        if _dtypes.is_integer(reading.dtype) and _dtypes.is_integer(wanted):
            return reading.cast(wanted)  # exact, or an error
        if reading.dtype != wanted:
            why = f"it is {reading.dtype}, and the template has {wanted}; dtype= casts floats"
            self._ledger.refuse(order.path, why)
        return reading
