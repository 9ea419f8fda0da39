"""The arguments that commands share, and the parsing of those that are more than a word."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tensorstore_py._errors import ArgumentError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}

Url = Annotated[str, typer.Argument(metavar="URL", help="A path or any fsspec URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Tag = Annotated[str | None, typer.Option(help="The version to read; by default the newest.")]
Select = Annotated[
    list[str] | None,
    typer.Option("--select", "-s", metavar="PATTERN", help="Only names that match. Repeatable."),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        "-o",
        metavar="KEY=VALUE",
        help="For the filesystem, such as anon=true or client_kwargs.region_name=x. Repeatable.",
    ),
]
SecondOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--second-storage-option",
        "-O",
        metavar="KEY=VALUE",
        help="For the second URL, which otherwise takes those of -o if its protocol is the same.",
    ),
]


def storage_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise ArgumentError("a storage option is written KEY=VALUE")  # it may be a secret
        *parents, last = name.split(".")
        branch = options
        for parent in parents:
            if not isinstance(branch := branch.setdefault(parent, {}), dict):
                raise ArgumentError(f"the storage option {parent!r} is given twice")
        branch[last] = text if last in ("key", "secret", "password") else _value(text)
    return options


def second_options(
    first_url: str, url: str, first: Sequence[str] | None, own: Sequence[str] | None
) -> dict[str, Any]:
    """The same protocol shares options, and a local path needs none."""
    protocols = {each.partition("://")[0] for each in (first_url, url) if "://" in each}
    return storage_options(own or (first if "://" in url and len(protocols) == 1 else None))


def seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)):
        raise ArgumentError(f"an age is a number and s, m, h or d, such as 12h; not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def index(text: str) -> Any:
    """Read what stands between the brackets of a numpy index. Nothing is evaluated."""
    try:
        match ast.parse(f"_[{text}]", mode="eval").body:
            case ast.Subscript(value=ast.Name(), slice=node):
                return _term(node)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise ArgumentError(f"{text!r} is no slice; write one as in numpy, such as '0, 2:8, ::-1'")


def _term(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_term, node.elts))
    if isinstance(node, ast.Slice):
        return slice(_term(node.lower), _term(node.upper), _term(node.step))
    return None if node is None else ast.literal_eval(node)


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
