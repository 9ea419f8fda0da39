"""Our own format: a checkpoint, one of its versions, or one array of a version."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensorstore_py._dtypes import Shape
from tensorstore_py._engine import roots
from tensorstore_py._engine.buffers import BufferPool
from tensorstore_py._engine.reader import read_tasks
from tensorstore_py._errors import (
    CorruptError,
    MissingDependencyError,
    NotFoundError,
    TensorStoreError,
    VersionReplacedError,
    add_context,
)
from tensorstore_py._layout import arrays
from tensorstore_py._layout.documents import DOCUMENT_NAME, Document, parsing, unseal
from tensorstore_py._layout.manifest import Manifest, StoredTensor
from tensorstore_py._layout.root import Root, VersionEntry
from tensorstore_py._tree import encoding
from tensorstore_py._tree.nodes import shown, tensor_paths
from tensorstore_py.plugin import (
    Format,
    Location,
    Probe,
    ReadRequest,
    Source,
    Task,
    TensorInfo,
    TensorRef,
)
from tensorstore_py.plugin._registry import registry


class NativeFormat(Format):
    name = "tensorstore_py"
    priority = 100  # a lenient Zarr reader must never get to see our data

    def open(self, probe: Probe) -> Source | None:
        document = roots.our_document(probe)
        if document is None:
            return None
        location = probe.location
        if document.kind == "root":
            entry = _choose(roots.as_root(document, location), probe.tag, location)
            return _open_version(location / entry.id, entry)
        if document.kind == "array":
            return _array_source(location, document)
        return _version_source(location, document)[0]


def _choose(root: Root, tag: str | None, location: Location) -> VersionEntry:
    if not root.versions:
        raise NotFoundError(f"no save to {location.url} has finished")
    if tag is None:
        return root.versions[-1]
    tagged = {entry.tag: entry for entry in root.versions if entry.tag is not None}
    if tag not in tagged:
        tags = ", ".join(map(repr, tagged)) or "none"
        raise NotFoundError(f"{location.url} has no version tagged {tag!r}; its tags are: {tags}")
    return tagged[tag]


def _open_version(folder: Location, entry: VersionEntry) -> Source:
    file = folder / DOCUMENT_NAME
    with _explaining_absence(folder):
        data = file.read_document()
    source, found = _version_source(folder, unseal(data, file.url))
    if found.id != entry.id:
        raise CorruptError(f"{file.url} belongs to another version, {found.id}")
    return source


def _version_source(folder: Location, document: Document) -> tuple["NativeSource", VersionEntry]:
    with parsing((folder / DOCUMENT_NAME).url):
        manifest = Manifest.from_document(document)
        tree = encoding.decode(manifest.tree)
        if not {ref.key for _, ref in tensor_paths(tree)} <= manifest.tensors.keys():
            raise ValueError("the tree names a tensor that is not stored")
        source = NativeSource(folder, manifest.tensors, tree)
        source.metadata = dict(encoding.decode(manifest.metadata))
    source.version = roots.version_of(manifest.entry, folder)
    return source, manifest.entry


def _array_source(folder: Location, document: Document) -> Source:
    with parsing((folder / DOCUMENT_NAME).url):
        tensor = StoredTensor(arrays.from_node(document.node), backend=None, variant=None)
    source = NativeSource(folder.parent, {folder.name: tensor}, TensorRef(folder.name))
    source.url = folder.url
    return source


@contextmanager
def _explaining_absence(version: Location) -> Iterator[None]:
    """Every object is written, so a missing one means damage, or that its version is gone."""
    try:
        yield
    except NotFoundError as error:
        if roots.was_dropped(version):
            raise VersionReplacedError(
                f"a later save replaced {version.url}; open the checkpoint again, or save with"
                " tag= or keep= so that versions stay"
            ) from None
        raise CorruptError(str(error)) from error


class NativeSource(Source):
    def __init__(self, folder: Location, stored: dict[str, StoredTensor], tree: Any) -> None:
        self.url = folder.url
        self.tensors = {
            key: TensorInfo(each.array.grid.shape, each.array.dtype, each.backend, each.variant)
            for key, each in stored.items()
        }
        self._folder = folder
        self._stored = stored
        self._tree = tree

    @property
    def concurrency(self) -> int:
        return self._folder.store.concurrency

    def tree(self) -> Any:
        return self._tree

    def chunks(self, key: str) -> Shape:
        return self._stored[key].array.grid.tile

    def tensor_url(self, key: str) -> str:
        return (self._folder / key).url

    def check(self, key: str) -> None:
        if compression := self._stored[key].array.compression:
            try:
                registry().stored_codec(compression.name)
            except MissingDependencyError as error:
                raise MissingDependencyError(f"{self._named(key)} of {self.url}: {error}") from None

    def plan(self, requests: Sequence[ReadRequest]) -> Iterator[Task]:
        for request in requests:
            self.check(request.key)
        pool = BufferPool()
        for request in requests:
            key = request.key
            with self._blaming(key):
                for task in read_tasks(
                    self._folder / key,
                    self._stored[key].array,
                    request.selection,
                    request.out,
                    pool,
                ):
                    yield Task(partial(self._run, key, task), task.memory)

    def _run(self, key: str, task: Task) -> None:
        with self._blaming(key), _explaining_absence(self._folder):
            task.run()

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except TensorStoreError as error:
            add_context(error, before=f"{self._named(key)}: ")
            raise

    def _named(self, key: str) -> str:
        path = next(path for path, ref in tensor_paths(self._tree) if ref.key == key)
        return f"tensor {shown(path or (key,))}"
