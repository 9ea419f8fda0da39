"""The processes that make one call together. What fails on one of them fails on all."""

import json
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tensorstore_py import _errors
from tensorstore_py._distributed.channels import Channel, GlooChannel, JaxChannel, NoChannel
from tensorstore_py._dtypes import Array
from tensorstore_py._errors import ArgumentError, MismatchError, RankError, UnsupportedError

LEADER = 0
_LEAST_OBJECT_BYTES = 2 << 20
_OBJECT_BYTES_PER_CELL = 64 << 10  # the more ranks, the dearer each request

_T = TypeVar("_T")


class Group:
    """Every rank takes the same steps in the same order, from one thread at a time.

    A step is named, so that ranks in different calls get an error and not each other's values.
    It takes functions, and an error in one of them is raised on every rank, which leaves the group
    fit for use. Losing a rank does not. Values travel as JSON, so tuples arrive as lists.
    """

    def __init__(self, rank: int, members: Sequence[int], channel: Channel) -> None:
        self.rank = rank
        self.members = tuple(members)
        """Each rank's global process number, by which a `Spread` names it."""
        self.size = len(members)
        self.process = self.members[rank]
        self._channel = channel
        self._breakage: str | None = None

    def least_object_bytes(self, cells: int) -> int:
        """Give the size below which ranks join their cells of a tensor rather than write each."""
        least = max(cells * _OBJECT_BYTES_PER_CELL, _LEAST_OBJECT_BYTES)
        return min(least, self._channel.largest_worth_sending)

    def decide(
        self, step: str, report: Callable[[], Any], verdict: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """Run `report` on every rank, and give them all the leader's `verdict` on the results."""
        self._check_whole()
        own_error = None
        try:
            message = _pack({"step": step, "value": report()})
        except BaseException as error:
            own_error, message = error, _pack(self._failure(error))
        with self._talking():
            if self.rank == LEADER:
                answer, leader_error = self._lead(step, message, verdict)
                own_error = own_error or leader_error
            else:
                self._send(LEADER, message)
                answer = self._receive(LEADER)
        reply = _unpack(answer)
        self._breakage = reply.get("breakage")
        if own_error is not None:
            raise own_error
        if "error" in reply:
            raise _rebuilt(**reply["error"])
        return reply["value"]

    def from_leader(self, step: str, compute: Callable[[], Any]) -> Any:
        """Give every rank what the leader alone computes."""
        return self.decide(step, lambda: None, lambda _: compute())

    def together(self, step: str, work: Callable[[], _T]) -> _T:
        """Give this rank's own result, of any type, once `work` has succeeded on every rank."""
        results: list[_T] = []
        self.decide(step, lambda: results.append(work()), lambda _: None)
        return results[0]

    def exchange(
        self, outgoing: Iterable[tuple[int, Array]], incoming: Mapping[int, Array]
    ) -> None:
        """Send and fill flat arrays of bytes, by rank. Both ends must know each one's length.

        Each is sent before the next is drawn, so only one is held at a time.
        """
        self._check_whole()
        with self._talking():
            waits = [self._channel.receive(rank, out) for rank, out in incoming.items()]
            for rank, data in outgoing:
                self._channel.send(rank, data)()
            for wait in waits:
                wait()

    def _lead(
        self, step: str, own: bytes, verdict: Callable[[Sequence[Any]], Any]
    ) -> tuple[bytes, BaseException | None]:
        """Hear every rank out, even after a failure, so that none is still at work. Answer all."""
        messages, lost = {LEADER: own}, {}
        for rank in range(1, self.size):
            try:
                messages[rank] = self._receive(rank)
            except RuntimeError as error:
                lost[rank] = error
        own_error = None
        if lost:
            rank, cause = next(iter(lost.items()))
            breakage = f"rank {rank} died, or did not answer within the group's timeout ({cause})"
            answer = _pack({"breakage": breakage, "error": {"message": breakage}})
        else:
            try:
                answer = _pack({"value": verdict(_values(step, messages))})
            except _RankFailed as failed:
                answer = _pack(failed.args[0])
            except BaseException as error:
                own_error, answer = error, _pack(self._failure(error))
        for rank in messages.keys() - {LEADER}:
            with suppress(RuntimeError):  # the verdict stands, and the next step will notice
                self._send(rank, answer)
        return answer, own_error

    def _failure(self, error: BaseException) -> dict[str, Any]:
        kind = type(error).__name__
        if isinstance(error, MismatchError):
            summary = f"on rank {self.rank}: {error.args[0]}"
            return {"error": {"kind": kind, "message": summary, "problems": error.problems}}
        if getattr(_errors, kind, None) is type(error):
            return {"error": {"kind": kind, "message": f"on rank {self.rank}: {error}"}}
        return {"error": {"message": f"rank {self.rank} raised {kind}: {error}"}}

    def _send(self, rank: int, message: bytes) -> None:
        self._channel.send(rank, np.array([len(message)], "<u8").view(np.uint8))()
        self._channel.send(rank, np.frombuffer(bytearray(message), np.uint8))()

    def _receive(self, rank: int) -> bytes:
        length = np.empty(1, "<u8")
        self._channel.receive(rank, length.view(np.uint8))()
        message = np.empty(length.item(), np.uint8)
        self._channel.receive(rank, message)()
        return message.tobytes()

    def _check_whole(self) -> None:
        if self._breakage is not None:
            raise RankError(f"this group failed earlier, so make a new one: {self._breakage}")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Once a message is cut short, the next might be taken for its rest. So there is none."""
        self._breakage = "it was interrupted"
        try:
            self._channel.connect()
            yield
        except RuntimeError as error:
            self._breakage = f"a rank died, or did not answer within the group's timeout ({error})"
            raise RankError(self._breakage) from error
        self._breakage = None


class _RankFailed(Exception):
    """Carries a rank's failure, as it is sent."""


def _values(step: str, messages: Mapping[int, bytes]) -> list[Any]:
    """Give each rank's value. Equal messages are parsed once, and give the same object."""
    parsed = {message: _unpack(message) for message in set(messages.values())}
    reports = [parsed[message] for message in messages.values()]
    for report in reports:
        if "error" in report:
            raise _RankFailed(report)
    for rank, report in enumerate(reports):
        if report["step"] != step:
            raise ArgumentError(
                f"rank {LEADER} is at {step!r} and rank {rank} at {report['step']!r};"
                " every rank of a group must make the same calls in the same order"
            )
    return [report["value"] for report in reports]


def _pack(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def _unpack(message: bytes) -> Any:
    return json.loads(zlib.decompress(message))


def _rebuilt(message: str, kind: str = "RankError", problems: Sequence[str] = ()) -> Exception:
    cls = getattr(_errors, kind)
    error: Exception = cls(message, problems) if cls is MismatchError else cls(message)
    return error


_lock = threading.Lock()
_torch_groups: WeakKeyDictionary[Any, dict[str, Group]] = WeakKeyDictionary()
_jax_groups: dict[tuple[Any, str], Group] = {}


def group_of(value: object, purpose: str = "blocking") -> Group:
    """Give the group for a `group=` argument. This waits for nobody: its first step connects.

    Each purpose has a channel apart, on which one thread may work beside the others.
    """
    if value is None:
        return Group(0, [0], NoChannel())
    name = f"tensorstore_py/{purpose}"
    dist = sys.modules.get("torch.distributed")
    with _lock:
        if isinstance(value, str) and value == "jax":
            return _jax_group(name)
        if dist is not None and dist.is_available() and isinstance(value, dist.ProcessGroup):
            groups = _torch_groups.setdefault(value, {})
            if name not in groups:
                members = dist.get_process_group_ranks(value)
                groups[name] = Group(value.rank(), members, GlooChannel(value, name))
            return groups[name]
    if dist is not None and isinstance(value, int) and value == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("this rank is not in the group; only its members make the call")
    raise UnsupportedError(
        "group= takes a torch ProcessGroup, such as torch.distributed.group.WORLD, or the string"
        f" 'jax', not {value!r}"
    )


def _jax_group(name: str) -> Group:
    jax = import_module("jax")
    client = import_module("jax._src.distributed").global_state.client  # it has no public name
    if (client, name) not in _jax_groups:
        rank, size = jax.process_index(), jax.process_count()
        if client is None and size > 1:
            raise ArgumentError("group='jax' needs jax.distributed.initialize() to be called first")
        _jax_groups[client, name] = Group(rank, range(size), JaxChannel(client, rank, name))
    return _jax_groups[client, name]
