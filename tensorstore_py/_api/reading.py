"""Fills arrays from views of stored tensors: one plan, all requests in flight together."""

import dataclasses
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorstore_py._bursts import burst
from tensorstore_py._dtypes import Array, Box, DType, Shape, as_bits, cast_into
from tensorstore_py._engine.scheduler import Limits, run_tasks
from tensorstore_py._errors import blaming
from tensorstore_py._plan.view import View
from tensorstore_py.plugin import ReadRequest, Source, Task, TensorInfo
from tensorstore_py.plugin._source import Cost, Selection, usable_cores

# Of the memory budget, a quarter holds values that await rearranging or casting.
_STAGING_SHARE = 4
_PARTS_PER_WAVE = 4


@dataclass(frozen=True, slots=True, eq=False)
class Reading:
    """A view of a stored tensor, and the casts to apply to it in turn."""

    source: Source
    key: str
    name: str
    view: View
    casts: tuple[DType, ...] = ()

    @classmethod
    def whole(cls, source: Source, key: str, name: str) -> "Reading":
        return cls(source, key, name, View.whole(tuple(source.tensors[key].shape)))

    @property
    def stored(self) -> TensorInfo:
        return self.source.tensors[self.key]

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def dtype(self) -> DType:
        return self.casts[-1] if self.casts else self.stored.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.dtype.itemsize

    @property
    def subject(self) -> str:
        return f"tensor {self.name!r} of {self.source.url}"

    @property
    def is_whole(self) -> bool:
        """Whether it takes every stored element, each in its own place."""
        return self.shape == tuple(self.stored.shape) and self.view.is_in_stored_order

    def cost(self) -> Cost:
        return self.source.cost(self.key, self.view.selection) if self.nbytes else Cost(0, 0)

    def viewed(self, view: View) -> "Reading":
        return dataclasses.replace(self, view=view)

    def boxed(self, box: Box) -> "Reading":
        return self.viewed(self.view[box])

    def cast(self, dtype: DType) -> "Reading":
        return (
            self if dtype == self.dtype else dataclasses.replace(self, casts=(*self.casts, dtype))
        )


class Derived(Source):
    """One tensor that is worked out from a reading, so that it can be viewed like a stored one."""

    def __init__(self, base: Reading, shape: Shape, dtype: DType) -> None:
        self.base = base
        self.url = base.source.url
        self.tensors = {base.key: TensorInfo(shape, dtype, base.stored.backend)}

    @abstractmethod
    def fill(self, request: ReadRequest, limits: Limits) -> None:
        """Answer a request, with reads of its own that keep within `limits`."""

    def plan(self, requests: Sequence[ReadRequest]) -> Iterable[Task]:
        limits = Limits.of(1, None, 1)
        return (Task(partial(self.fill, request, limits), limits.memory) for request in requests)

    def cost(self, key: str, selection: Selection) -> Cost:
        return self.base.cost()

    def check(self, key: str) -> None:
        self.base.source.check(self.base.key)

    @property
    def concurrency(self) -> int:
        return self.base.source.concurrency

    def reading(self) -> Reading:
        return Reading.whole(self, self.base.key, self.base.name)


Fill = tuple[Reading, Array]


class _Part(NamedTuple):
    """A reading that is rearranged or cast on its way to `out[where]`."""

    reading: Reading
    out: Array
    where: tuple[Any, ...]


def fill_arrays(fills: Iterable[Fill], limits: Limits) -> None:
    direct: list[Fill] = []
    staged: list[Fill] = []
    with burst():
        for reading, out in fills:
            if out.size:
                (direct if _lands_in_place(reading, out) else staged).append((reading, out))
        requests = [(reading.source, _request(reading, out)) for reading, out in direct]
    if not staged:
        _read(requests, limits)
        return
    wave_bytes = limits.memory // _STAGING_SHARE
    limits = limits.with_memory(limits.memory // 2)
    for wave in _waves(staged, wave_bytes):
        _read_staged(wave, requests, limits)
        requests = []


def _lands_in_place(reading: Reading, out: Array) -> bool:
    same_bits = not reading.casts and out.dtype == reading.dtype
    return same_bits and out.flags.c_contiguous and reading.view.is_in_stored_order


def _request(reading: Reading, out: Array | None) -> ReadRequest:
    selection = reading.view.selection
    shape = tuple(map(len, selection))
    buffer = np.empty(shape, reading.stored.dtype) if out is None else out.reshape(shape)
    return ReadRequest(reading.key, selection, buffer)


def _read(requests: Sequence[tuple[Source, ReadRequest]], limits: Limits) -> None:
    by_source: dict[int, tuple[Source, list[ReadRequest]]] = {}
    for source, request in requests:
        if isinstance(source, Derived):  # as a task, it would not know the caller's limits
            source.fill(request, limits)
        else:
            by_source.setdefault(id(source), (source, []))[1].append(request)
    plans = (source.plan(its_requests) for source, its_requests in by_source.values())
    run_tasks(itertools.chain.from_iterable(plans), limits)


def _waves(staged: list[Fill], wave_bytes: int) -> Iterator[list[_Part]]:
    wave: list[_Part] = []
    held = 0
    for reading, out in staged:
        widest = max(dtype.itemsize for dtype in (reading.stored.dtype, *reading.casts))
        for index in reading.view.parts(max(wave_bytes // _PARTS_PER_WAVE // widest, 1 << 12)):
            view = reading.view[index]
            size = math.prod(view.shape) * widest
            if wave and held + size > wave_bytes:
                yield wave
                wave, held = [], 0
            wave.append(_Part(reading.viewed(view), out, index))
            held += size
    yield wave


def _read_staged(wave: list[_Part], also: list[tuple[Source, ReadRequest]], limits: Limits) -> None:
    requests = [(part.reading.source, _request(part.reading, None)) for part in wave]
    _read(also + requests, limits)
    finishing = (
        Task(partial(_finish, part, request.out), 2 * max(part.reading.nbytes, request.out.nbytes))
        for part, (_, request) in zip(wave, requests, strict=True)
    )
    run_tasks(finishing, Limits(min(limits.concurrency, usable_cores()), limits.memory))


def _finish(part: _Part, selected: Array) -> None:
    reading, out, where = part
    values, target = reading.view.arrange(selected), out[where]
    with blaming(reading.subject):
        for dtype in reading.casts[:-1]:
            values, before = np.empty(values.shape, dtype), values
            cast_into(values, before)
        cast_into(target, values)
    if any(isinstance(term, np.ndarray) for term in where):  # then `target` is a copy
        as_bits(out)[where] = as_bits(target)
