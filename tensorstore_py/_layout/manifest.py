"""A version's document: its tree, its tensors, and a copy of every array's metadata."""

import re
from dataclasses import dataclass
from typing import Any, Self

from tensorstore_py._layout import arrays
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.documents import Document, optional_text, seal, zarr_node
from tensorstore_py._layout.root import VersionEntry
from tensorstore_py.plugin._limits import TENSORS

_ARRAY_NAME = re.compile(r"\w[\w.~-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    array: StoredArray
    backend: str | None
    variant: str | None


@dataclass(frozen=True, slots=True)
class Manifest:
    entry: VersionEntry
    """What the root says of this version, so that a lost root can be rebuilt."""
    tensors: dict[str, StoredTensor]
    """By the name of the array's folder."""
    tree: Any
    """Encoded as JSON values, like `metadata`."""
    metadata: Any

    def encode(self) -> bytes:
        ours = {
            "version": self.entry.to_json(),
            "metadata": self.metadata,
            "tree": self.tree,
            "tensors": {name: _origin(tensor) for name, tensor in self.tensors.items()},
        }
        nodes = {name: arrays.to_node(tensor.array) for name, tensor in self.tensors.items()}
        consolidated = {"kind": "inline", "must_understand": False, "metadata": nodes}
        return seal(zarr_node("version", ours, consolidated_metadata=consolidated))

    @classmethod
    def from_document(cls, document: Document) -> Self:
        ours, nodes = document.ours, document.node["consolidated_metadata"]["metadata"]
        TENSORS.check(len(ours["tensors"]))
        for name in ours["tensors"]:
            if not _ARRAY_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a folder inside the version")
        parsed = arrays.from_nodes(nodes[name] for name in ours["tensors"])
        tensors = {
            name: StoredTensor(
                array,
                optional_text(origin["backend"]),
                optional_text(origin.get("variant")),
            )
            for (name, origin), array in zip(ours["tensors"].items(), parsed, strict=True)
        }
        return cls(VersionEntry.from_json(ours["version"]), tensors, ours["tree"], ours["metadata"])


def _origin(tensor: StoredTensor) -> dict[str, Any]:
    return {"backend": tensor.backend} | ({"variant": tensor.variant} if tensor.variant else {})
