"""Understands `progress=`: nothing, a bar, or the caller's function."""

from typing import TypeAlias

from tensorstore_py._engine.meter import Meter, Report
from tensorstore_py._errors import UnsupportedError

Progress: TypeAlias = bool | Report | None
"""True draws a bar. A function gets the bytes done and the bytes in all."""


def meter_for(progress: Progress, verb: str) -> Meter:
    if isinstance(progress, bool):
        return _Bar(verb) if progress else Meter()
    if progress is not None and not callable(progress):
        raise UnsupportedError(f"progress takes True or a function(done, total), not {progress!r}")
    return Meter(progress)


class _Bar(Meter):
    """Goes to standard error, from the first report on."""

    def __init__(self, verb: str) -> None:
        from rich import console, progress  # noqa: PLC0415 - slow to import

        super().__init__(self._draw)
        self._display = progress.Progress(
            progress.TextColumn(verb),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._row = self._display.add_task(verb)

    def close(self) -> None:
        if self._display.live.is_started:
            self._display.stop()

    def _draw(self, done: int, total: int) -> None:
        self._display.update(self._row, completed=done, total=total)
        self._display.start()
