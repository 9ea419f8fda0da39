"""Loads into objects that already exist."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorstore_py import _dtypes
from tensorstore_py._api import matching
from tensorstore_py._api.agreement import open_same_version, unused_by_all
from tensorstore_py._api.delivery import Delivery, deliver
from tensorstore_py._api.fulfilment import Fulfilment, Wishes
from tensorstore_py._api.lazy import LAZY, LazyTensor, frameworks
from tensorstore_py._api.opening import Readable, StorageOptions, is_url, restarting
from tensorstore_py._api.progress import Progress, meter_for
from tensorstore_py._api.reading import Reading
from tensorstore_py._distributed.group import group_of
from tensorstore_py._dtypes import DType
from tensorstore_py._engine.scheduler import Limits
from tensorstore_py._errors import (
    PartlyLoadedError,
    TensorStoreError,
    UnsupportedError,
    add_context,
)
from tensorstore_py._plan.view import bands
from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.ledger import Ledger, Order
from tensorstore_py._tree.nodes import Path, dotted
from tensorstore_py._tree.objects import Frameworks
from tensorstore_py._tree.rebuild import Rebuilder, Seat
from tensorstore_py._tree.templates import Matcher
from tensorstore_py.plugin import Source

_PARTLY_WRITTEN = ". The target is partly written: load it again before using it"
_ELEMENTS_COMPARED_AT_ONCE = 4 << 20


@dataclass(frozen=True, slots=True)
class LoadReport:
    missing: list[str]
    """Names that the target has and the checkpoint lacks."""
    unexpected: list[str]
    """Names that the checkpoint has and the target lacks."""


def load_into(
    target: Any,
    url: Readable,
    *,
    prefix: str | None = None,
    strict: bool = True,
    cast: bool = False,
    tag: str | None = None,
    types: Iterable[type] = (),
    group: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
    concurrency: int | None = None,
    memory_budget: int | None = None,
) -> LoadReport:
    """Fill a module, a state dict or a tree in place, after checking that all of it fits.

    Optimizers and schedulers are handed their state, and plain values are replaced.

    Args:
        target: What to fill.
        url: A checkpoint or file in any readable format, a file's bytes, or a list of these.
        prefix: The branch of the checkpoint that corresponds to `target`.
        strict: If false, report missing and unexpected names rather than raising.
        cast: Allow a tensor's dtype to differ from the stored one.
        tag: The version to load; by default the newest.
        types: Dataclasses, named tuples and enums to rebuild in the replaced values.
        group: A torch process group, or "jax". All its ranks call this, and get the same version.
            No target changes unless all fit, and a name is unexpected only if no rank has it.
        storage_options: Passed to the filesystem.
        progress: True for a bar, or a function of the bytes done and the bytes in all.
        concurrency: The most requests in flight.
        memory_budget: The most bytes to hold beyond the tensors themselves.
    """
    if is_url(target):
        raise UnsupportedError("load_into(target, url) takes the target first, and got a URL there")
    if isinstance(target, type):
        raise UnsupportedError(
            f"load_into fills an object; for a new one, use load(url, {target.__name__})"
        )
    classes = matching.checked_types(types)
    # Bad keywords are refused while the target is untouched.
    Limits.of(concurrency, memory_budget, 1, meter_for(progress, "loading"))
    ranks = group_of(group)
    source = restarting(lambda: open_same_version(ranks, url, storage_options, tag))

    def match() -> _Plan:
        top = matching.descend(source.tree(), prefix, source.url)
        seat = Seat(ranks.rank, ranks.size)
        rebuilder = Rebuilder(Ledger(), frameworks(), source.tensors, classes, seat)
        return _Plan(target, source, top, rebuilder, cast=cast)

    plan = ranks.together("load_into", match)
    missing, unexpected = plan.missing, unused_by_all(ranks, plan.unused)
    ranks.together("check", partial(plan.check, *((missing, unexpected) if strict else ([], []))))
    ranks.together("fill", partial(plan.carry_out, concurrency, memory_budget, progress))
    return LoadReport(list(map(dotted, missing)), list(map(dotted, unexpected)))


class _Plan:
    """All that is to change in a target."""

    def __init__(
        self, target: Any, source: Source, top: Cursor, rebuilder: Rebuilder, *, cast: bool
    ) -> None:
        self._source = source
        self._ledger = ledger = rebuilder.ledger
        self._update = Matcher(rebuilder, in_place=True).match_top(target, top)
        filling = _Filling(source, ledger, cast=cast)
        fresh = [each for each in ledger.orders if each.template is None or each.backend is LAZY]
        self._fulfilment = Fulfilment(source, fresh, Wishes(), ledger)
        self._deliveries = [*filling.deliveries.values(), *self._fulfilment.deliveries]
        known = rebuilder.frameworks
        self.missing = [path for path, value in ledger.absent if not filling.covers(value, known)]
        self.unused = ledger.unexpected(top)

    def check(self, missing: list[Path], unexpected: list[Path]) -> None:
        summary = f"{self._source.url} does not fit the target, which is unchanged"
        matching.raise_on_misfit(summary, self._ledger, missing, unexpected)
        for delivery in self._deliveries:
            self._source.check(delivery.reading.key)
        for delivery in self._fulfilment.deliveries:
            delivery.check()

    def carry_out(
        self, concurrency: int | None, memory_budget: int | None, progress: Progress
    ) -> None:
        try:
            deliver(self._deliveries, concurrency, memory_budget, progress)
            self._fulfilment.hand_out()
            self._update()
        except TensorStoreError as error:
            add_context(error, after=_PARTLY_WRITTEN)
            raise
        except Exception as error:
            raise PartlyLoadedError(
                f"loading {self._source.url} failed: {error!r}{_PARTLY_WRITTEN}"
            ) from error


class _Filling:
    """Checks the orders for existing tensors, and gives one delivery for each piece of memory."""

    def __init__(self, source: Source, ledger: Ledger, *, cast: bool) -> None:
        self._source = source
        self._cast = cast
        self.deliveries: dict[Hashable, Delivery] = {}
        for order in ledger.orders:
            if order.template is not None and order.backend is not LAZY:
                order.result = order.template
                if problem := self._add(order):
                    ledger.refuse(order.path, problem)

    def covers(self, value: Any, known: Frameworks) -> bool:
        """Whether a tensor is filled under another name, as files that drop ties expect."""
        backend = known.owner(type(value))
        if backend is None:
            return False
        try:
            backend.describe(value)
        except TypeError:  # sparse or the like, so it has no identity and was not filled
            return False
        return (backend.name, backend.identity(value)) in self.deliveries

    def _add(self, order: Order) -> str | None:
        backend, tensor = order.backend, order.template
        assert backend is not None
        if not backend.is_mutable(tensor):
            return (
                f"this {backend.name} tensor is immutable, read-only, broadcast or without memory;"
                " use load(url, like=...)"
            )
        reading = Reading.whole(self._source, order.key, dotted(order.path))
        stored, wanted = reading.dtype, backend.describe(tensor).dtype.newbyteorder("=")
        if stored != wanted and not (self._cast and _can_cast(stored, wanted)):
            way_out = "; pass cast=True to convert" if _can_cast(stored, wanted) else ""
            return f"dtype {stored} is stored, and the target has {wanted}{way_out}"
        delivery = Delivery(reading.cast(wanted), backend, tensor=tensor)
        first = self.deliveries.setdefault((backend.name, backend.identity(tensor)), delivery)
        if first.reading.key != order.key and not _same_values(first.reading, delivery.reading):
            return f"the target ties it to {first.reading.name!r}, and the stored values differ"
        return None


def _can_cast(stored: DType, wanted: DType) -> bool:
    return _breadth(stored) <= _breadth(wanted)


def _breadth(dtype: DType) -> int:
    """Rank the kinds of number: bool, integer, real, complex."""
    if dtype.kind == "b":
        return 0
    if _dtypes.is_integer(dtype):
        return 1
    return 2 if _dtypes.is_real_float(dtype) else 3


def _same_values(left: Reading, right: Reading) -> bool:
    first, second = (LazyTensor(reading, None, None) for reading in (left, right))
    return all(
        _dtypes.same_bits(first[band].numpy(), second[band].numpy())
        for band in bands(left.shape, _ELEMENTS_COMPARED_AT_ONCE)
    )
