"""What the ranks of one load settle between them. A process alone is a group of one."""

from collections.abc import Sequence
from functools import partial

from tensorstore_py._api.opening import Readable, StorageOptions, open_source
from tensorstore_py._distributed.group import LEADER, Group
from tensorstore_py._tree.nodes import Path, dotted
from tensorstore_py.plugin import Source


def open_same_version(
    group: Group, url: Readable, storage_options: StorageOptions, tag: str | None
) -> Source:
    """The leader alone reads the root, so a save that commits meanwhile splits no ranks."""
    opened: list[Source] = []
    pins: dict[str, str] = {}

    def choose() -> dict[str, str]:
        opened.append(open_source(url, storage_options, tag, pins))
        return pins

    follow = partial(open_source, url, storage_options, tag, group.from_leader("open", choose))
    return group.together("open", opened.pop if group.rank == LEADER else follow)


def unused_by_all(group: Group, unused: list[Path]) -> list[Path]:
    """Leave out what another rank, such as another pipeline stage, has a place for."""

    def common(reports: Sequence[list[str]]) -> list[str]:
        distinct = {id(report): report for report in reports}.values()
        return list(set.intersection(*map(set, distinct)))

    names = set(group.decide("compare names", lambda: list(map(dotted, unused)), common))
    return [path for path in unused if dotted(path) in names]
