"""Makes the new tensors that a load has ordered."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorstore_py import _dtypes
from tensorstore_py._api.delivery import Delivery, as_variant, variant_of
from tensorstore_py._api.lazy import LAZY, LazyTensor, choose_backend
from tensorstore_py._api.reading import Reading
from tensorstore_py._dtypes import DType
from tensorstore_py._tree.ledger import Ledger, Order
from tensorstore_py._tree.nodes import dotted
from tensorstore_py.plugin import Backend, Source


@dataclass(frozen=True, slots=True)
class Wishes:
    """What the caller asked of tensors in general."""

    backend: str | None = None
    device: Any = None
    dtype: DType | None = None


class _Product(NamedTuple):
    """A delivery, and what to make of it."""

    delivery: Delivery
    variant: str | None
    cls: type | None


class Fulfilment:
    """Meets orders with new tensors. Tied orders get the same one."""

    def __init__(
        self, source: Source, orders: Sequence[Order], wishes: Wishes, ledger: Ledger
    ) -> None:
        self._source = source
        self._wishes = wishes
        self._ledger = ledger
        self._shared: dict[tuple[Any, ...], Delivery] = {}
        self._orders = [(order, self._product(order)) for order in orders]

    @property
    def deliveries(self) -> list[Delivery]:
        return [each for each in self._shared.values() if each.backend is not LAZY]

    def hand_out(self) -> None:
        results: dict[_Product, Any] = {}
        for order, product in self._orders:
            if product not in results:
                results[product] = self._result(*product)
            order.result = results[product]

    def _result(self, delivery: Delivery, variant: str | None, cls: type | None) -> Any:
        if delivery.backend is LAZY:
            return LazyTensor(delivery.reading, self._wishes.backend, self._wishes.device)
        tensor = as_variant(delivery, variant)
        return tensor if cls is None else delivery.backend.as_type(tensor, cls)

    def _product(self, order: Order) -> _Product:
        delivery = self._delivery(order)
        variant = variant_of(delivery.reading, delivery.backend)
        if order.template is not None:
            try:
                variant = delivery.backend.variant_like(order.template, variant)
            except ValueError as error:
                self._ledger.refuse(order.path, str(error))
        return _Product(delivery, variant, order.cls)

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
        device = order.device if device is None else device
        if order.template is not None:
            device = backend.device_of(order.template) if device is None else device
            reading = self._as_template(reading, order, backend)
        # Shardings over different devices can print alike.
        place = device if isinstance(device, Hashable) else repr(device)
        identity = order.key, backend.name, reading.dtype, place
        return self._shared.setdefault(identity, Delivery(reading, backend, device))

    def _as_template(self, reading: Reading, order: Order, backend: Backend) -> Reading:
        wanted = backend.describe(order.template).dtype
        wanted = wanted if wanted.isnative else wanted.newbyteorder("=")
        if _dtypes.is_integer(reading.dtype) and _dtypes.is_integer(wanted):
            # Exact either way, or an error. The backend's own error knows the way out.
            return reading if backend.made_dtype(reading.dtype) == wanted else reading.cast(wanted)
        if reading.dtype != wanted:
            why = f"it is {reading.dtype}, and the template has {wanted}; dtype= casts floats"
            self._ledger.refuse(order.path, why)
        return reading
