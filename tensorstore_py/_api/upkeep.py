"""Lists, removes and tidies a checkpoint's versions."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from types import EllipsisType

from tensorstore_py._api import background
from tensorstore_py._api.opening import StorageOptions, Url, check_tag
from tensorstore_py._engine import plain_commit, roots
from tensorstore_py._engine.commit import delete_version
from tensorstore_py._errors import ArgumentError, NotFoundError
from tensorstore_py._layout.claim import Claim
from tensorstore_py._layout.documents import DOCUMENT_NAME, Document, parsing
from tensorstore_py._layout.manifest import Manifest
from tensorstore_py._layout.names import is_version_id, time_of
from tensorstore_py._layout.root import Root
from tensorstore_py.plugin import Location, Probe
from tensorstore_py.plugin._source import Version

_LOCK = f".{DOCUMENT_NAME}.lock"
_ROOT_DRAFT = re.compile(r"\.zarr\.json\.[0-9a-f]{16}\.tmp")


def history(url: Url, *, storage_options: StorageOptions = None) -> list[Version]:
    """Give the versions that a checkpoint keeps, oldest first."""
    location = Location.of(url, storage_options)
    document = _top_document(Probe(location))
    if document.kind == "claim":
        return []
    if document.kind == "version":
        return [roots.version_of(_manifest(document, location).entry, location)]
    entries = roots.as_root(document, location).versions
    return [roots.version_of(entry, location / entry.id) for entry in entries]


def remove(
    url: Url, *, tag: str | EllipsisType = ..., storage_options: StorageOptions = None
) -> None:
    """Delete the version with this tag, the version at this URL, or else a whole checkpoint.

    Files that are not ours stay.
    """
    if tag is None:  # as `remove(url, tag=version.tag)` would pass for an untagged version
        raise ArgumentError("tag=None could mean one version or all; pass version.url, or no tag")
    location = Location.of(url, storage_options)
    background.wait_for_saves_to(location.url)
    if tag is not ...:
        check_tag(tag)
        document = _top_document(Probe(location))
        root = roots.as_root(document, location) if document.kind == "root" else Root()
        _remove_version(location / roots.tagged(root, tag, location).id)
    elif is_version_id(location.name):
        _remove_version(location)
    else:
        _remove_checkpoint(location)


def gc(
    url: Url,
    *,
    older_than: timedelta | float = timedelta(days=1),
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Delete what failed saves left behind, and give its URLs.

    Args:
        url: A checkpoint.
        older_than: Spare saves that began less long ago, as a `timedelta` or in seconds. One
            that is older and still running fails, and commits nothing.
        dry_run: Only say what would be deleted.
        storage_options: Passed to the filesystem.
    """
    cutoff = _cutoff(older_than)
    location = Location.of(url, storage_options)
    probe = Probe(location)
    document = _top_document(probe)
    gone = []
    if document.kind == "root":
        gone = _collect_versions(location, roots.as_root(document, location), cutoff, dry_run)
    elif document.kind == "claim":
        claim = _claim(document, location)
        is_dead = claim.condemned or time_of(claim.id) <= cutoff
        if is_dead and (dry_run or plain_commit.clear(location, claim, claim.encode())):
            gone = [location]
    for draft in (location / name for name in probe.names if _ROOT_DRAFT.fullmatch(name)):
        with suppress(NotFoundError):
            if (written := draft.modified()) is not None and written <= cutoff:
                gone.append(draft)
                if not dry_run:
                    draft.delete()
    return [each.url for each in gone]


def _top_document(probe: Probe) -> Document:
    location = probe.location
    document = roots.our_document(probe)
    if document is None:
        raise NotFoundError(f"there is no checkpoint with versions at {location.url}")
    if document.kind == "array" or is_version_id(location.name):
        raise ArgumentError(f"{location.url} is one {document.kind}; pass the checkpoint's own URL")
    return document


def _manifest(document: Document, location: Location) -> Manifest:
    with parsing((location / DOCUMENT_NAME).url):
        return Manifest.from_document(document)


def _claim(document: Document, location: Location) -> Claim:
    with parsing((location / DOCUMENT_NAME).url):
        return Claim.from_json(document.ours)


def _remove_version(folder: Location) -> None:
    checkpoint = folder.parent
    if not roots.as_root(_top_document(Probe(checkpoint)), checkpoint).names(folder.name):
        raise NotFoundError(f"{checkpoint.url} has no version {folder.name}")
    roots.change(checkpoint, lambda root: root.without(folder.name))
    delete_version(folder)


def _remove_checkpoint(location: Location) -> None:
    probe = Probe(location)
    document, names = _top_document(probe), probe.names
    if document.kind == "root":
        _remove_versions(location, set(filter(is_version_id, names)))
    else:
        if document.kind == "claim":
            claim = _claim(document, location)
        else:
            manifest = _manifest(document, location)
            others = set(names) - manifest.contents.arrays.keys()
            claim = Claim(manifest.entry.id, tuple(sorted(others)))
        if not plain_commit.clear(location, claim, probe.document(DOCUMENT_NAME) or b""):
            return _remove_checkpoint(location)  # its save has just finished
    left = location.list_folder()
    if DOCUMENT_NAME not in left:
        droppings = [name for name in left if name == _LOCK or _ROOT_DRAFT.fullmatch(name)]
        for name in droppings:
            (location / name).delete()
        if droppings and len(droppings) == len(left):  # so it is a disk's folder, now empty
            location.delete_folder()
    return None


def _remove_versions(location: Location, folders: set[str]) -> None:
    empty = Root()  # its new identity refuses the saves that are under way

    def emptied(root: Root) -> Root:
        if root.identity == empty.identity:
            return root
        folders.update(entry.id for entry in root.versions)
        return empty

    roots.change(location, emptied)
    for name in folders:
        delete_version(location / name)
    if not any(map(is_version_id, location.list_folder())):  # or a new save has begun
        (location / DOCUMENT_NAME).delete()


def _collect_versions(
    location: Location, root: Root, cutoff: datetime, dry_run: bool
) -> list[Location]:
    old = sorted(
        name for name in location.list_folder() if is_version_id(name) and time_of(name) <= cutoff
    )
    if not dry_run:  # first in the root, so that a slow writer cannot commit what is deleted
        root = roots.change(location, lambda root: root.condemning(old))
    leftovers = [location / name for name in old if not root.names(name)]
    for folder in () if dry_run else leftovers:
        delete_version(folder)
    return leftovers


def _cutoff(age: object) -> datetime:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise ArgumentError(f"older_than takes a timedelta or seconds, from 0 up, not {age!r}")
    now = datetime.now(UTC)
    return now - timedelta(seconds=min(seconds, now.timestamp()))
