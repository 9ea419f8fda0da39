"""Counts the bytes of tensors that a call has moved."""

import threading
from collections.abc import Callable

Report = Callable[[int, int], object]


class Meter:
    """Reports are made one at a time, from any thread, and never run ahead of the total."""

    def __init__(self, report: Report | None = None) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, nbytes: int) -> None:
        self._total += nbytes
        self._tell(0)

    def advance(self, nbytes: int) -> None:
        if nbytes:
            self._tell(nbytes)

    def catch_up(self) -> None:
        """Count all that was expected as done, since a plugin's tasks need not say their size."""
        self.advance(self._total - self._done)

    def close(self) -> None:
        """Take down whatever displays the counts."""

    def _tell(self, nbytes: int) -> None:
        if self._report is not None:
            with self._lock:
                self._done = min(self._done + nbytes, self._total)
                self._report(self._done, self._total)
