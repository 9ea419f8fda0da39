"""Loads a tree."""

from collections.abc import Iterable
from typing import Any, TypedDict, TypeVar, Unpack, get_origin, overload

from tensorstore_py._api import matching
from tensorstore_py._api.delivery import deliver
from tensorstore_py._api.fulfilment import Fulfilment, Wishes
from tensorstore_py._api.lazy import frameworks
from tensorstore_py._api.opening import Readable, StorageOptions, is_url, open_source, restarting
from tensorstore_py._dtypes import parse_float
from tensorstore_py._errors import ArgumentError, UnsupportedError
from tensorstore_py._tree import selection
from tensorstore_py._tree.ledger import Ledger
from tensorstore_py._tree.rebuild import Rebuilder
from tensorstore_py._tree.templates import Matcher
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
    storage_options: StorageOptions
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
    storage_options: StorageOptions = None,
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
        storage_options: Passed to the filesystem.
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

    def attempt() -> Any:
        source = open_source(url, storage_options, tag)
        tree = source.tree() if patterns is None else selection.select(source.tree(), patterns)
        top = matching.descend(tree, prefix, source.url)
        ledger = Ledger()
        rebuilder = Rebuilder(ledger, frameworks(), source.tensors, classes)
        if like is None:
            build = rebuilder.build(top, Any if cls is None else cls)
        else:
            build = Matcher(rebuilder, in_place=False).match_top(like, top)
        fulfilment = Fulfilment(source, ledger.orders, wishes, ledger)
        guided = strict and (cls is not None or like is not None or bool(classes))
        matching.raise_on_misfit(
            f"{source.url} does not fit {getattr(cls, '__name__', 'the tree asked for')}",
            ledger.problems,
            [path for path, _ in ledger.absent] if strict else [],
            ledger.unexpected(top) if guided else [],
        )
        deliver(fulfilment.deliveries, concurrency, memory_budget)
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
