"""A plugin of each kind, written as a stranger would: with public names only."""

import json
import sys
import threading
from functools import partial

import numpy as np

from tensorstore_py.plugin import (
    Backend,
    Codec,
    Format,
    Source,
    Store,
    Task,
    TensorInfo,
    Transport,
    hookimpl,
)


class Crate:
    def __init__(self, array):
        self.array = array


class CrateBackend(Backend):
    name = "Crate"

    def is_installed(self):
        return __name__ in sys.modules

    def owns(self, cls):
        return issubclass(cls, Crate)

    def describe(self, tensor):
        return TensorInfo(tensor.array.shape, tensor.array.dtype)

    def to_numpy(self, tensor, box):
        return tensor.array[(*box, ...)]

    def from_numpy(self, array, device):
        return Crate(array)

    def is_mutable(self, tensor):
        return True

    def assign(self, tensor, array):
        tensor.array = array


class Mirror(Codec):
    name = "mirror"
    zarr_name = "example.mirror"

    def configure(self, level, dtype):
        return {}

    def encode(self, data, configuration):
        return bytes(data)[::-1]

    def decode(self, data, configuration, out):
        out[:] = bytes(data)[::-1]


MAGIC = b"HEXDUMP\n"


def hexdump(arrays):
    entries = {name: (a.shape, a.dtype.name, a.tobytes().hex()) for name, a in arrays.items()}
    return MAGIC + json.dumps(entries).encode()


class HexSource(Source):
    def __init__(self, location):
        entries = json.loads(bytes(location.read(len(MAGIC), location.size())))
        self.url = location.url
        self.arrays = {
            name: np.frombuffer(bytes.fromhex(text), dtype).reshape(shape)
            for name, (shape, dtype, text) in entries.items()
        }
        self.tensors = {name: TensorInfo(a.shape, a.dtype) for name, a in self.arrays.items()}

    def plan(self, requests):
        return [Task(partial(self.answer, request)) for request in requests]

    def answer(self, request):
        request.fill(self.arrays[request.key][request.box])


class HexFormat(Format):
    name = "hexdump"
    source_class = HexSource

    def open(self, probe):
        is_ours = probe.head is not None and probe.head.startswith(MAGIC)
        return self.source_class(probe.location) if is_ours else None


class ShelfStore(Store):
    def __init__(self):
        self.objects = {}
        self.lock = threading.Lock()

    def url(self, path):
        return f"shelf://{path}"

    def read(self, path, start, stop):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path][start:stop]

    def size(self, path):
        return len(self.read(path, 0, None))

    def below(self, path):
        return [name for name in list(self.objects) if name.startswith(f"{path}/")]

    def list_folder(self, path):
        return list({name[len(path) + 1 :].partition("/")[0] for name in self.below(path)})

    def write(self, path, data):
        self.objects[path] = bytes(data)

    def read_for_swap(self, path):
        data = self.read(path, 0, None)
        return data, data

    def swap(self, path, data, token, *, durable):
        with self.lock:
            if self.objects.get(path) != token:
                return False
            self.write(path, data)
            return True

    def delete(self, path):
        self.objects.pop(path, None)

    def delete_folder(self, path):
        for name in self.below(path):
            del self.objects[name]


class Shelf(Transport):
    name = "shelf"

    def __init__(self, store, prefix="shelf://", priority=0):
        self.store, self.prefix, self.priority = store, prefix, priority

    def connect(self, url, storage_options):
        return (self.store, url.partition("://")[2]) if url.startswith(self.prefix) else None


@hookimpl
def tensorstore_backends():
    return [CrateBackend()]


@hookimpl
def tensorstore_codecs():
    return [Mirror()]


@hookimpl
def tensorstore_sources():
    return [HexFormat()]


@hookimpl
def tensorstore_transports():
    return [Shelf(ShelfStore())]
