"""The built-in codecs."""

from tensorstore_py._codecs.blosc import Blosc
from tensorstore_py._codecs.deflate import Gzip, Zlib
from tensorstore_py._codecs.none import NoCompression
from tensorstore_py._codecs.zstd import Zstd
from tensorstore_py.plugin import Codec, hookimpl


@hookimpl
def tensorstore_codecs() -> list[Codec]:
    return [NoCompression(), Gzip(), Zlib(), Zstd(), Blosc()]
