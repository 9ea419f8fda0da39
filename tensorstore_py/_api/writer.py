"""Saves a version tensor by tensor."""

import dataclasses
import logging
import threading
from typing import Any, Self, Unpack

from tensorstore_py._api.draft import Draft
from tensorstore_py._api.opening import Url
from tensorstore_py._api.save_options import SaveOptions
from tensorstore_py._errors import ArgumentError, NameNotFoundError, StorageError, UnsupportedError
from tensorstore_py._tree.flatten import Leaf
from tensorstore_py.plugin._source import Version

_logger = logging.getLogger("tensorstore_py")


class Writer:
    """Takes tensors inside one `with` block. Calls from several threads take turns."""

    def __init__(self, draft: Draft) -> None:
        self.version: Version | None = None
        """What was committed, once the block has ended."""
        self._draft = draft
        self._lock = threading.Lock()
        self._was_entered = False
        self._is_open = False
        self._failure: BaseException | None = None
        self._tree: dict[str, Any] = {}
        self._described: list[Leaf] = []

    def __enter__(self) -> Self:
        if self._was_entered:
            raise ArgumentError(f"the writer for {self._draft.url} was used already; make another")
        self._was_entered = True
        self._draft.begin()
        self._is_open = True
        return self

    def add(self, name: str, tensor: Any) -> None:
        """Write a tensor, or anything else that `save` takes. It is then free to be changed."""
        with self._lock:
            if not self._is_open:
                raise ArgumentError("add() works only inside `with writer(url) as out:`")
            self._check_no_failure()
            try:
                self._add(name, tensor)
            except BaseException as error:
                self._failure = error
                raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with self._lock:
                self._is_open = False
            if kind is None:
                self._check_no_failure()
                self.version = self._draft.commit(self._tree)
                self._report_unused_options()
        finally:
            if self.version is None:
                self._draft.abandon()

    def _add(self, name: str, tensor: Any) -> None:
        if not isinstance(name, str):
            raise UnsupportedError(
                f"add(name, tensor) takes a string first, not a {type(name).__name__}"
            )
        name = str.__str__(name)  # a subclass, such as numpy's, cannot be stored
        if name in self._tree:
            raise ArgumentError(f"{name!r} was already added to {self._draft.url}")
        node, leaves = self._draft.flatten(tensor, (name,))
        self._draft.write(self._draft.plan(leaves))
        self._tree[name] = node
        self._described += (dataclasses.replace(leaf, tensor=None) for leaf in leaves.values())

    def _check_no_failure(self) -> None:
        if self._failure is not None:
            raise StorageError(
                f"nothing is saved to {self._draft.url}, since an add() failed: {self._failure!r}"
            ) from self._failure

    def _report_unused_options(self) -> None:
        # `save` refuses these before it starts. Here that would throw all the work away.
        try:
            self._draft.options.check_patterns(self._described)
        except (ArgumentError, NameNotFoundError) as error:
            _logger.warning("%s was saved, but %s", self._draft.url, error)


def writer(url: Url, **options: Unpack[SaveOptions]) -> Writer:
    """Give a context manager that saves a dict an entry at a time, with the keywords of `save`.

    Its `add(name, tensor)` writes at once. The version is committed when the block ends, unless
    the block or any `add` raised.
    """
    return Writer(Draft.of(url, options))
