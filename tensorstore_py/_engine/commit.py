"""A save's life: claim the place, write a version beside the others, swap the root."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tensorstore_py._engine import roots
from tensorstore_py._errors import (
    AccessError,
    ExistsError,
    StorageError,
    TensorStoreError,
    add_context,
)
from tensorstore_py._layout.documents import DOCUMENT_NAME
from tensorstore_py._layout.names import is_version_id
from tensorstore_py._layout.root import Root, VersionEntry
from tensorstore_py.plugin import Location, Probe

_logger = logging.getLogger("tensorstore_py")
_jitter = random.SystemRandom()  # the global generator may be part of the training state

_MAX_RACES = 200
_MAX_FAILED_SWAPS = 3
_LONGEST_PAUSE = 1.0
_ZARR_V2_DOCUMENTS = {".zgroup", ".zarray"}


@dataclass(frozen=True, slots=True)
class Policy:
    keep: int | None = None
    overwrite: bool = True
    durable: bool = True
    versioned: bool = True


def commit_for(checkpoint: Location, entry: VersionEntry, policy: Policy) -> "Commit":
    return Commit(checkpoint, entry, policy)


class Commit:
    """One attempt to add a version to a checkpoint."""

    def __init__(self, checkpoint: Location, entry: VersionEntry, policy: Policy) -> None:
        self._checkpoint = checkpoint
        self._entry = entry
        self._policy = policy
        self._swap_sent = False
        self.folder = checkpoint / entry.id

    def begin(self) -> None:
        """Claim the place. The version may then be written to `folder`."""
        self._claimed = self._claim()
        self._check_slot(self._claimed)

    def publish(self, entry: VersionEntry, document: bytes) -> None:
        """Make the written version current, under an entry that now has its size."""
        self._entry = entry
        file = self.folder / DOCUMENT_NAME
        file.write(document)  # last, so that a folder which has it is complete
        if self._policy.durable:
            for place in (file, self.folder, self._checkpoint):
                place.sync()
        self._discard(self._publish(self._claimed))

    def abandon(self) -> None:
        # A swap that was sent may yet land, and must then find its data.
        if not self._swap_sent:
            self._discard([self._entry.id])

    def _claim(self) -> Root:
        """Give the root, creating an empty one if the place is free."""
        checkpoint = self._checkpoint
        if checkpoint.store.read_only:
            raise AccessError(f"{checkpoint.url} is read-only; save elsewhere, and copy the folder")
        probe = Probe(checkpoint)
        if document := roots.our_document(probe):
            return roots.as_root(document, checkpoint)
        if probe.document(DOCUMENT_NAME) is not None or _ZARR_V2_DOCUMENTS & set(probe.names):
            raise ExistsError(f"{checkpoint.url} holds Zarr data from another tool; save elsewhere")
        if probe.head is not None:
            raise ExistsError(f"{checkpoint.url} is a file, and a checkpoint is a folder")
        if any(map(is_version_id, checkpoint.url.split("/"))):
            raise ExistsError(
                f"{checkpoint.url} lies in a version's folder, which a later save may delete;"
                " save elsewhere"
            )
        empty = Root()
        return empty if self._swap(empty, None) else roots.read_for_swap(checkpoint)[0]

    def _check_slot(self, root: Root) -> None:
        if not self._policy.overwrite and any(map(self._entry.takes_slot_of, root.versions)):
            tag = self._entry.tag
            slot = "an untagged version" if tag is None else f"a version tagged {tag!r}"
            raise ExistsError(f"{self._checkpoint.url} already has {slot}, and overwrite=False")

    def _publish(self, claimed: Root) -> list[str]:
        """Swap the root until it has our version. Give the versions that this dropped."""
        root, token = roots.read_for_swap(self._checkpoint)
        failures = 0
        for race in range(_MAX_RACES):
            if root.identity != claimed.identity:  # some of our objects may have gone with it
                raise StorageError(f"{self._checkpoint.url} was deleted during the save")
            self._check_slot(root)
            new_root = root.with_version(self._entry, self._policy.keep)
            dropped = [old.id for old in root.versions if not new_root.names(old.id)]
            self._swap_sent = True
            try:
                if self._swap(new_root, token):
                    return dropped
                failure = None
            except StorageError as error:
                failure, failures = error, failures + 1
            time.sleep(_jitter.uniform(0, min(0.005 * 2**race, _LONGEST_PAUSE)))
            # Even a refusal may be the answer to a client's retry of a swap that succeeded.
            root, token = self._read_after_swap(root)
            if self._entry.id in root.commits:
                if self._policy.durable:
                    self._checkpoint.sync()  # this may be the step at which the swap failed
                return [old for old in dropped if not root.names(old)]
            if failure is not None and failures == _MAX_FAILED_SWAPS:
                add_context(failure, after=self._doubt)
                raise failure
        raise StorageError(f"cannot commit to {self._checkpoint.url}: too many competing saves")

    @property
    def _doubt(self) -> str:
        return f"; the save of {self.folder.url} may or may not have been committed"

    def _read_after_swap(self, before: Root) -> tuple[Root, object]:
        try:
            root, token = roots.read_for_swap(self._checkpoint)
        except TensorStoreError as error:
            add_context(error, after=self._doubt)
            raise
        if self._entry.id not in root.commits and not root.remembers_all_since(before):
            raise StorageError(f"{self._checkpoint.url} changed too often to follow{self._doubt}")
        return root, token

    def _swap(self, root: Root, token: object) -> bool:
        file = self._checkpoint / DOCUMENT_NAME
        return file.swap(root.encode(), token, durable=self._policy.durable)

    def _discard(self, version_ids: Sequence[str]) -> None:
        for version_id in version_ids:
            try:
                (self._checkpoint / version_id).delete_folder()
            except TensorStoreError as error:
                _logger.warning("a folder that no version needs was left behind: %s", error)
