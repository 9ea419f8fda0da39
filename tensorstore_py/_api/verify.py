"""Reads a checkpoint through, and lists all that is wrong with it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from tensorstore_py._api.opening import Readable, StorageOptions, is_url, open_source, restarting
from tensorstore_py._api.progress import Progress, meter_for
from tensorstore_py._api.reading import Reading
from tensorstore_py._api.streaming import stream
from tensorstore_py._engine import roots
from tensorstore_py._engine.audit import audit_tasks
from tensorstore_py._engine.meter import Meter
from tensorstore_py._engine.scheduler import Limits, run_tasks
from tensorstore_py._errors import (
    CorruptError,
    LimitError,
    MissingDependencyError,
    UnsupportedError,
)
from tensorstore_py._layout.names import is_version_id
from tensorstore_py._sources.native import NativeSource, explaining_absence, open_version
from tensorstore_py._tree.nodes import dotted, tensor_paths
from tensorstore_py.plugin import Location, Probe, Source, Task


@dataclass(frozen=True, slots=True)
class VerifyReport:
    problems: list[str] = field(default_factory=list)
    """A line for each object that is damaged, missing or cannot be checked here."""
    without_checksum: list[str] = field(default_factory=list)
    """Tensors that read without error, but whose format has no checksum to vouch for them."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    url: Readable,
    *,
    tag: str | None = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
    concurrency: int | None = None,
    memory_budget: int | None = None,
) -> VerifyReport:
    """Check every version that is kept, or the one with this tag. It changes nothing.

    Damage goes in the report. A URL with nothing at it, or storage that fails, is an error.
    """
    with closing(meter_for(progress, "verifying")) as meter:

        def attempt() -> VerifyReport:
            check = _Check(meter, concurrency, memory_budget)
            for open_one in check.versions(url, storage_options, tag):
                with check.noting():
                    check.source(open_one())
            meter.catch_up()
            check.report.problems.sort()
            return check.report

        return restarting(attempt)


class _Check:
    def __init__(self, meter: Meter, concurrency: int | None, memory_budget: int | None) -> None:
        self.report = VerifyReport()
        self._limits_for = partial(Limits.of, concurrency, memory_budget, meter=meter)

    @contextmanager
    def noting(self, subject: str = "") -> Iterator[None]:
        try:
            yield
        except (CorruptError, LimitError, MissingDependencyError) as error:
            self.report.problems.append(f"{subject}{error}")

    def versions(
        self, url: Readable, options: StorageOptions, tag: str | None
    ) -> Iterable[Callable[[], Source]]:
        alone = [partial(open_source, url, options, tag)]
        if tag is not None or not is_url(url):
            return alone
        location = Location.of(url, options)
        probe = Probe(location)
        with self.noting():
            document = roots.our_document(probe)
            if document is None or document.kind != "root":
                return alone
            entries = roots.as_root(document, location).versions
            return [partial(open_version, location / entry.id) for entry in entries] or alone
        return [
            partial(open_version, location / name) for name in filter(is_version_id, probe.names)
        ]

    def source(self, source: Source) -> None:
        limits = self._limits_for(source.concurrency)
        limits.meter.expect(sum(info.nbytes for info in source.tensors.values()))
        names = {ref.key: dotted(path) or ref.key for path, ref in tensor_paths(source.tree())}
        if isinstance(source, NativeSource):
            tasks = (
                Task(partial(self._audit, source, names.get(name), task), task.memory, task.nbytes)
                for name, array in source.contents.arrays.items()
                for task in audit_tasks(source.folder / name, array)
            )
            run_tasks(tasks, limits)
            return
        read = [key for key, name in names.items() if self._reads(source, key, name, limits)]
        self.report.without_checksum.extend(
            names[key] for key in read if not source.was_checksummed(key)
        )

    def _audit(self, source: NativeSource, name: str | None, task: Task) -> None:
        subject = "packed tensors: " if name is None else f"tensor {name!r}: "
        with self.noting(subject), explaining_absence(source.folder):
            task.run()

    def _reads(self, source: Source, key: str, name: str, limits: Limits) -> bool:
        whole = Reading.whole(source, key, name)
        with self.noting(f"tensor {name!r}: "):
            try:
                source.check(key)
            except UnsupportedError as error:
                raise CorruptError(str(error)) from error
            deque(stream([[whole]], limits), maxlen=0)
            return True
        return False
