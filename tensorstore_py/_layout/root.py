"""The root document: which versions a checkpoint has. Replacing it commits a save."""

import secrets
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from tensorstore_py._layout.documents import natural, optional_text, seal, zarr_node
from tensorstore_py._layout.names import is_version_id

_COMMITS_REMEMBERED = 128


@dataclass(frozen=True, slots=True)
class VersionEntry:
    id: str
    tag: str | None
    time: datetime
    nbytes: int
    rotating: bool
    """Whether it was saved with `keep`, which lets later saves with `keep` drop it."""

    def takes_slot_of(self, other: "VersionEntry") -> bool:
        if self.tag is not None:
            return other.tag == self.tag
        return other.tag is None and not self.rotating and not other.rotating

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "tag": self.tag,
            "time": self.time.isoformat(),
            "nbytes": self.nbytes,
            "rotating": self.rotating,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        if not is_version_id(data["id"]):
            raise ValueError(f"{data['id']!r} is not the name of a version")
        return cls(
            data["id"],
            optional_text(data["tag"]),
            datetime.fromisoformat(data["time"]),
            natural(data["nbytes"]),
            bool(data["rotating"]),
        )


@dataclass(frozen=True, slots=True)
class Root:
    sequence: int = 0
    """How many commits there have been."""
    versions: tuple[VersionEntry, ...] = ()
    """Oldest first; the last is current."""
    commits: tuple[str, ...] = ()
    """The ids of the latest commits, by which a writer recognises its own."""
    identity: str = field(default_factory=lambda: secrets.token_hex(8))
    """Never changes, so a writer can tell a checkpoint from a later one at the same URL."""

    def with_version(self, new: VersionEntry, keep: int | None) -> "Root":
        versions = [old for old in self.versions if not new.takes_slot_of(old)] + [new]
        if keep is not None:
            expired = {entry.id for entry in [v for v in versions if v.rotating][:-keep]}
            versions = [entry for entry in versions if entry.id not in expired]
        commits = (*self.commits, new.id)[-_COMMITS_REMEMBERED:]
        return Root(self.sequence + 1, tuple(versions), commits, self.identity)

    def names(self, version_id: str) -> bool:
        return any(entry.id == version_id for entry in self.versions)

    def remembers_all_since(self, earlier: "Root") -> bool:
        return 0 <= self.sequence - earlier.sequence <= len(self.commits)

    def encode(self) -> bytes:
        ours = {
            "identity": self.identity,
            "sequence": self.sequence,
            "current": self.versions[-1].id if self.versions else None,
            "versions": [entry.to_json() for entry in self.versions],
            "commits": list(self.commits),
        }
        return seal(zarr_node("root", ours))

    @classmethod
    def from_json(cls, ours: dict[str, Any]) -> Self:
        versions = tuple(map(VersionEntry.from_json, ours["versions"]))
        if ours["current"] != (versions[-1].id if versions else None):
            raise ValueError("the current version is not the last one")
        commits = tuple(map(str, ours["commits"]))
        return cls(natural(ours["sequence"]), versions, commits, str(ours["identity"]))
