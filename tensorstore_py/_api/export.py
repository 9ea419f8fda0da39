"""Writes named tensors as safetensors or npz, holding only a few bands of them at a time."""

import io
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tensorstore_py._api.reading import Reading
from tensorstore_py._api.streaming import stream
from tensorstore_py._dtypes import as_bytes, is_extension
from tensorstore_py._engine.buffers import BLOCK_BYTES
from tensorstore_py._engine.scheduler import Limits
from tensorstore_py._errors import ArgumentError, ExistsError, UnsupportedError
from tensorstore_py._layout.safetensors import encode_header
from tensorstore_py.plugin import Location, TensorInfo
from tensorstore_py.plugin._transport import Bytes

INDEX_SUFFIX = ".safetensors.index.json"

Readings = Mapping[str, Reading]


def write_safetensors(
    file: Location, readings: Readings, metadata: Mapping[str, str], limits: Limits
) -> None:
    file.write_stream(_safetensors(readings, metadata, limits))


def write_split_safetensors(
    index: Location, readings: Readings, metadata: Mapping[str, str], limits: Limits, most: int
) -> None:
    """Write files of at most `most` bytes of tensors each, and last their Hugging Face index."""
    groups = _split(readings, most)
    stem = index.name[: -len(INDEX_SUFFIX)]
    parts = {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    streams = {name: _safetensors(group, metadata, limits) for name, group in parts.items()}
    # Several files cannot be replaced at once, and loaders prefer a single file to an index.
    rivals = {name.lower() for name in (index.name, f"{stem}.safetensors", *parts)}
    if taken := sorted(name for name in index.parent.list_folder() if name.lower() in rivals):
        raise ExistsError(
            f"{index.parent.url} already holds {taken[0]!r}, and old weights could be taken for"
            " new ones; remove the old files, or convert into another folder"
        )
    for name, parts_of_file in streams.items():
        (index.parent / name).write_stream(parts_of_file)
    document = {
        "metadata": {"total_size": sum(reading.nbytes for reading in readings.values())},
        "weight_map": {name: part for part, group in parts.items() for name in group},
    }
    index.write_stream([json.dumps(document, indent=2).encode(), b"\n"])


def write_npz(file: Location, readings: Readings, level: int | None, limits: Limits) -> None:
    """Write an archive that is deflated at `level`, or stored if that is None."""
    for name, reading in readings.items():
        if is_extension(reading.dtype):
            raise UnsupportedError(
                f"tensor {name!r} is {reading.dtype}, which npz cannot hold; cast floats with"
                " dtype='float32', or leave it out with select="
            )
        # numpy would give the tensor `a` to whoever asks for `a.npy`.
        if not name.isprintable() or (name.endswith(".npy") and name[:-4] in readings):
            raise ArgumentError(f"npz cannot hold the name {name!r}; leave it out with select=")
    file.write_stream(_npz(readings, level, limits))


def _split(readings: Readings, most: int) -> list[Readings]:
    groups: list[dict[str, Reading]] = [{}]
    held = 0
    for name, reading in readings.items():
        if groups[-1] and held + reading.nbytes > most:
            groups.append({})
            held = 0
        groups[-1][name] = reading
        held += reading.nbytes
    return list(groups)


def _safetensors(
    readings: Readings, metadata: Mapping[str, str], limits: Limits
) -> Iterator[Bytes]:
    """Give a file's bytes. What it cannot hold is refused now, and values are read later."""
    infos = {name: TensorInfo(each.shape, each.dtype) for name, each in readings.items()}
    try:
        header, order = encode_header(infos, metadata or None)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error} with dtype=, or leave it out with select=") from None
    return itertools.chain([header], _values((readings[name] for name in order), limits))


class _Outbox(io.RawIOBase):
    """Collects what `zipfile` writes. It cannot seek, so nothing written is revised."""

    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: Bytes) -> int:  # type: ignore[override]
        self._data += data
        return len(data)

    def take(self) -> bytearray:
        data, self._data = self._data, bytearray()
        return data


def _npz(readings: Readings, level: int | None, limits: Limits) -> Iterator[Bytes]:
    outbox, values = _Outbox(), _values(readings.values(), limits)
    method = zipfile.ZIP_STORED if level is None else zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(outbox, "w", method, compresslevel=level) as archive:
        for name, reading in readings.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {
                    "descr": reading.dtype.str,
                    "fortran_order": False,
                    "shape": reading.shape,
                }
                np.lib.format.write_array_header_1_0(member, header)
                missing = reading.nbytes
                while missing:
                    missing -= member.write(next(values))
                    yield outbox.take()
    yield outbox.take()


def _values(readings: Iterable[Reading], limits: Limits) -> Iterator[memoryview]:
    """Give the tensors' bytes in C order, in blocks that each lie within one tensor."""
    for _, (band,) in stream(([reading] for reading in readings), limits):
        data = as_bytes(band)
        for start in range(0, len(data), BLOCK_BYTES):
            yield data[start : start + BLOCK_BYTES]
