"""What formats look at to recognise a URL. Each question is put to the storage once."""

from functools import cached_property

from tensorstore_py._errors import AccessError, NotFoundError
from tensorstore_py.plugin._location import Location

_HEAD_BYTES = 64 << 10


class Probe:
    """A URL that is being opened."""

    def __init__(self, location: Location, tag: str | None = None) -> None:
        self.location = location
        self.tag = tag
        """The version asked for. Only formats that keep versions need look at it."""
        self._files: dict[str, bytes | None] = {}

    @cached_property
    def head(self) -> bytes | None:
        """The first 64 KiB of the file at the URL, or None if it is no file."""
        try:
            return bytes(self.location.read_at_most(_HEAD_BYTES))
        except NotFoundError:
            return None

    @cached_property
    def names(self) -> list[str]:
        """The names inside the folder at the URL."""
        return self.location.list_folder()

    def document(self, name: str) -> bytes | None:
        """The content of a metadata file inside the folder at the URL, if it is there."""
        if name not in self._files:
            try:
                self._files[name] = (self.location / name).read_document()
            except NotFoundError:
                self._files[name] = None
            except AccessError:
                if not self.head:  # a signed URL opens its one file, and nothing beneath it
                    raise
                self._files[name] = None
        return self._files[name]
