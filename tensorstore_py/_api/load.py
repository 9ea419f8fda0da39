"""Loads a tree."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, get_origin, overload

from tensorstore_py._api import matching
from tensorstore_py._api.agreement import open_same_version, unused_by_all
from tensorstore_py._api.delivery import deliver
from tensorstore_py._api.fulfilment import Fulfilment, Wishes
from tensorstore_py._api.lazy import frameworks
from tensorstore_py._api.opening import Readable, StorageOptions, is_url, restarting
from tensorstore_py._api.progress import Progress
from tensorstore_py._bursts import burst
from tensorstore_py._distributed.group import group_of
from tensorstore_py._dtypes import parse_float
from tensorstore_py._errors import ArgumentError, UnsupportedError
from tensorstore_py._tree import selection
from tensorstore_py._tree.ledger import Build, Ledger
from tensorstore_py._tree.nodes import Path
from tensorstore_py._tree.rebuild import Rebuilder, Seat
from tensorstore_py._tree.templates import Matcher
from tensorstore_py.plugin import Source
from tensorstore_py.plugin._registry import registry

_T = TypeVar("_T")


class LoadOptions(TypedDict, total=False):
    backend: str | None
    device: Any
    dtype: Any
    select: str | Iterable[str] | None
    prefix: str | None
    tag: str | None
    types: Iterable[type]
    like: Any
    strict: bool
    group: Any
    storage_options: StorageOptions
    progress: Progress
    concurrency: int | None
    memory_budget: int | None


@overload
def load(url: Readable, cls: type[_T], **options: Unpack[LoadOptions]) -> _T: ...
@overload
def load(url: Readable, cls: None = None, **options: Unpack[LoadOptions]) -> Any: ...
def load(
    url: Readable,
    cls: Any = None,
    *,
    backend: str | None = None,
    device: Any = None,
    dtype: Any = None,
    select: str | Iterable[str] | None = None,
    prefix: str | None = None,
    tag: str | None = None,
    types: Iterable[type] = (),
    like: Any = None,
    strict: bool = True,
    group: Any = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
    concurrency: int | None = None,
    memory_budget: int | None = None,
) -> Any:
    """Load the tree that was saved, or an instance of `cls`.

    Args:
        url: A checkpoint or file in any readable format, a file's bytes, or a list of these.
        cls: A dataclass or other annotation. A field's annotation picks its framework.
        backend: The framework for tensors that no annotation or template decides. By default
            the one that saved each, or numpy where that is not installed.
        device: Where to put the tensors; by default the CPU.
        dtype: Cast real floating-point tensors to this.
        select: Patterns for the names to load. Nothing else is fetched.
        prefix: Load just the branch of this name.
        tag: The version to load; by default the newest.
        types: Dataclasses, named tuples and enums to rebuild wherever they were saved.
        like: A tree whose structure, frameworks and placement the result takes. A JAX sharding
            in it places the whole branch that it stands for.
        strict: If false, ignore what `cls` or `like` has no place for, and keep the values of
            `like` that are not stored.
        group: A torch process group, or "jax". All its ranks call this, and get the same version.
        storage_options: Passed to the filesystem.
        progress: True for a bar, or a function of the bytes done and the bytes in all.
        concurrency: The most requests in flight.
        memory_budget: The most bytes to hold beyond the tensors themselves.
    """
    _check_shape_of_call(url, cls, like)
    classes = matching.checked_types(types)
    patterns = (
        select if isinstance(select, str) or not isinstance(select, Iterable) else list(select)
    )
    wishes = Wishes(
        None if backend is None else registry().backend(backend).name, device, parse_float(dtype)
    )

    ranks = group_of(group)
    is_guided = cls is not None or like is not None or bool(classes)

    @burst()
    def match(source: Source, ledger: Ledger) -> tuple[Build, Fulfilment, list[Path]]:
        tree = source.tree() if patterns is None else selection.select(source.tree(), patterns)
        top = matching.descend(tree, prefix, source.url)
        seat = Seat(ranks.rank, ranks.size)
        rebuilder = Rebuilder(ledger, frameworks(), source.tensors, classes, seat)
        if like is None:
            build = rebuilder.build(top, Any if cls is None else cls)
        else:
            build = Matcher(rebuilder, in_place=False).match_top(like, top)
        unused = ledger.unexpected(top) if strict and is_guided else []
        return build, Fulfilment(source, ledger.orders, wishes, ledger), unused

    def attempt() -> Any:
        source, ledger = open_same_version(ranks, url, storage_options, tag), Ledger()
        build, fulfilment, unused = ranks.together("load", partial(match, source, ledger))
        summary = f"{source.url} does not fit {getattr(cls, '__name__', 'the tree asked for')}"
        missing = [path for path, _ in ledger.absent] if strict else []
        unexpected = unused_by_all(ranks, unused)
        ranks.together(
            "check", lambda: matching.raise_on_misfit(summary, ledger, missing, unexpected)
        )
        ranks.together(
            "read", lambda: deliver(fulfilment.deliveries, concurrency, memory_budget, progress)
        )
        fulfilment.hand_out()
        return build()

    return restarting(attempt)


def _check_shape_of_call(url: object, cls: object, like: object) -> None:
    if is_url(cls) and not is_url(url):
        raise UnsupportedError("load(url, cls) takes the URL first")
    if cls is not None and like is not None:
        raise ArgumentError("pass either cls or like=, not both")
    is_annotation = isinstance(cls, type) or get_origin(cls) or hasattr(cls, "__type_params__")
    if cls is not None and not is_annotation:
        raise UnsupportedError(
            f"load(url, cls) takes a class, not a {type(cls).__name__}; to fill an object, use"
            " load_into(target, url)"
        )
