"""Runs one target under atheris: `python -m fuzz TARGET [libFuzzer flags]`."""

import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["tensorstore_py"]):
    import tensorstore_py as tsp
    import tensorstore_py._sources
    from fuzz.targets import TARGETS

_CAPS = ["-max_total_time=60", "-rss_limit_mb=2048", "-timeout=10", "-max_len=16384"]
_TOKEN = re.compile(rb'"[^"]*"|-?\d+|\[[^][]*\]|\{[^{}]*\}|true|false|null')
_ODD_NUMBERS = b"0 -1 1 1.5 1e999 NaN 65536 4294967296 9223372036854775807".split()
_ODD_VALUES = [*_ODD_NUMBERS, *b'true null "" ".." [] {} [[]] [0]'.split()]


def mutate(data: bytes, most: int, seed: int) -> bytes:
    """Most often swap one JSON value for another, since changed bytes rarely still parse."""
    dice, tokens = Random(seed), list(_TOKEN.finditer(data))
    if not tokens or dice.random() < 0.3:
        return atheris.Mutate(data, most)
    old, new = dice.choice(tokens), dice.choice([dice.choice(_ODD_VALUES), dice.choice(tokens)[0]])
    return (data[: old.start()] + new + data[old.end() :])[:most]


def main() -> None:
    target = TARGETS[sys.argv[1]]

    def run(data: bytes) -> None:
        with suppress(tsp.TensorStoreError):
            target.run(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *_CAPS, *sys.argv[2:], corpus], run, custom_mutator=mutate)
        atheris.Fuzz()


main()
