"""Saves a struct to a local folder, then reads a slice and a shard of it back."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

import tensorstore_py as tsp


@dataclass
class Linear(tsp.Storable):
    weight: np.ndarray
    bias: Annotated[np.ndarray | None, tsp.Compress("zstd", 3)] = None


def main(url: Path) -> None:
    weight = np.arange(1024 * 4096, dtype=np.float32).reshape(1024, 4096)
    version = Linear(weight, bias=np.zeros(1024, np.float32)).save(url)
    print(f"Saved {version.nbytes / 2**20:.0f} MiB as a Zarr group at {version.url}")

    with tsp.open(url) as checkpoint:
        lazy = checkpoint["weight"]
        print(f"Opened {lazy}, in tiles of {lazy.chunks}")

        corner = lazy[:2, 1:8:2].realize()
        np.testing.assert_array_equal(corner, weight[:2, 1:8:2])
        print(f"weight[:2, 1:8:2] =\n{corner}")

        shard = checkpoint.get_sharded("weight", dim=1, rank=3, world_size=8).realize()
        np.testing.assert_array_equal(shard, weight[:, 1536:2048])
        print(f"Rank 3 of 8 read its own columns: shape {shard.shape}")

    np.testing.assert_array_equal(Linear.load(url).weight, weight)
    print("The whole struct loads back unchanged")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "linear")
