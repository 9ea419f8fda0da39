"""Rebuilds objects from a stored tree, guided by annotations where there are any."""

import inspect
import numbers
import os
import typing
from collections import abc, defaultdict, deque
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from tensorstore_py._tree import hints, records
from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.ledger import Build, Ledger, Order, constant
from tensorstore_py._tree.nodes import (
    EnumMember,
    Path,
    Record,
    children,
    describe,
    is_flat_sequence,
    with_children,
)
from tensorstore_py._tree.objects import Frameworks
from tensorstore_py.plugin import TensorInfo, TensorRef

_SEQUENCES = (list, tuple, deque, set, frozenset)
_ALSO_ACCEPTED: dict[type, Any] = {
    bool: np.bool_,
    int: numbers.Integral,
    float: numbers.Real,
    complex: numbers.Complex,
}


class Rebuilder:
    """Notes in a ledger what a value needs and what is wrong, and says how to build it."""

    def __init__(
        self,
        ledger: Ledger,
        frameworks: Frameworks,
        tensors: abc.Mapping[str, TensorInfo],
        types: tuple[type, ...],
    ) -> None:
        self.ledger = ledger
        self.frameworks = frameworks
        self.tensors = tensors
        self.types = types

    def fork(self, ledger: Ledger, more_types: tuple[type, ...] = ()) -> "Rebuilder":
        return Rebuilder(ledger, self.frameworks, self.tensors, self.types + more_types)

    def build(self, cursor: Cursor, hint: Any = Any) -> Build:
        self.ledger.used.add(cursor.path)
        hint = hint if hint is Any else hints.unwrap(hint)[0]
        if hint is Any:
            return self._untyped(cursor)
        if arms := hints.arms(hint):
            return self._union(cursor, arms)
        cls = hints.class_of(hint)
        if cls is typing.Literal:
            return self._literal(cursor, hint)
        if isinstance(cls, hints.Unresolved):
            why = f"its annotation names {cls.__name__}, which the class's module does not define"
            return self._refuse(cursor, f"{why}; import it there, or pass it in types=")
        if not isinstance(cls, type):
            return self._untyped(cursor)
        if backend := self.frameworks.owner(cls):
            if not isinstance(cursor.value, TensorRef):
                return self._mismatch(cursor, hint)
            return self.ledger.order(Order(cursor.value.key, cursor.path, backend, cls))
        if issubclass(cls, Enum):
            return self._enum(cursor, cls)
        if hints.is_record(cls) or typing.is_typeddict(cls):
            return self._record(cursor, hint)
        if issubclass(cls, abc.Mapping):
            return self._mapping(cursor, hint)
        if issubclass(cls, _SEQUENCES) or cls in (
            abc.Sequence,
            abc.MutableSequence,
            abc.Set,
            abc.Iterable,
            abc.Collection,
        ):
            return self._sequence(cursor, hint)
        return self._scalar(cursor, cls)

    def _untyped(self, cursor: Cursor) -> Build:
        node = cursor.value
        if isinstance(node, TensorRef):
            return self.ledger.order(Order(node.key, cursor.path))
        if isinstance(node, Record | EnumMember):
            if cls := next((cls for cls in self.types if cls.__name__ == node.class_name), None):
                return self.build(cursor, cls)
            if isinstance(node, EnumMember):
                return self._key(node.value, Any, cursor.path)
            builds = {key: self.build(entry) for key, entry in cursor.entries.items()}
            if node.is_tuple:
                return lambda: records.stand_in_tuple(node.class_name, _built(builds))
            return lambda: _built(builds)
        if isinstance(node, dict):
            return self._mapping(cursor, abc.Mapping)
        if is_flat_sequence(node):
            return lambda: with_children(node, enumerate(node))
        if isinstance(node, _SEQUENCES):
            return self._sequence(cursor, abc.Collection)
        return constant(node)

    def _union(self, cursor: Cursor, arms: tuple[Any, ...]) -> Build:
        if cursor.value is not None:
            arms = tuple(arm for arm in arms if arm is not type(None))
        ranked = sorted(arms, key=lambda arm: not self._was_saved_as(arm, cursor.value))
        if len(ranked) > 1 and not self._was_saved_as(ranked[0], cursor.value, records_only=True):
            for arm in ranked:
                trial = Ledger()
                build = self.fork(trial).build(cursor, arm)
                if not (trial.problems or trial.unexpected(cursor)):
                    self.ledger.absorb(trial)
                    return build
            wanted = " | ".join(map(_hint_name, arms))
            return self._refuse(cursor, f"expected {wanted}, found {describe(cursor.value)}")
        return self.build(cursor, ranked[0])

    def _was_saved_as(self, hint: Any, node: object, *, records_only: bool = False) -> bool:
        hint = hints.unwrap(hint)[0]
        cls = hints.class_of(hint)
        if isinstance(node, Record | EnumMember):
            named = isinstance(cls, type) and cls.__name__ == node.class_name
            return named and not (records_only and typing.get_args(hint))
        if records_only:
            return False
        if isinstance(node, TensorRef):
            backend = self.frameworks.owner(cls)
            return backend is not None and backend.name == self.tensors[node.key].backend
        return type(node) is cls

    def _literal(self, cursor: Cursor, hint: Any) -> Build:
        node = cursor.value
        for allowed in typing.get_args(hint):
            found = records.enum_member(type(allowed), node) if isinstance(allowed, Enum) else node
            if type(found) is type(allowed) and found == allowed:
                return constant(allowed)
        return self._refuse(cursor, f"expected one of {typing.get_args(hint)}, found {node!r}")

    def _enum(self, cursor: Cursor, cls: type[Enum]) -> Build:
        node = cursor.value
        if (member := records.enum_member(cls, node)) is None:
            stored = node.name if isinstance(node, EnumMember) else node
            return self._refuse(cursor, f"{cls.__name__} has no member {stored!r}")
        return constant(member)

    def _record(self, cursor: Cursor, hint: Any) -> Build:
        node, cls = cursor.value, hints.class_of(hint)
        if not isinstance(node, Record | dict):
            return self._mismatch(cursor, hint)
        if (
            isinstance(node, Record)
            and (found := records.subclass_named(cls, node.class_name)) is not cls
        ):
            hint = cls = found
        builds = {}
        for field in hints.fields(hint, self.types):
            entry = cursor.child(field.key)
            if entry is None:
                if field.required:
                    self.ledger.refuse((*cursor.path, field.key), "missing from the checkpoint")
            elif entry.value is None and records.defaults_to_none(cls, field.name):
                builds[field.name] = self.build(entry)
            else:
                builds[field.name] = self.build(entry, field.hint)
        return lambda: records.construct(cls, _built(builds))

    def _mapping(self, cursor: Cursor, hint: Any) -> Build:
        node, cls = cursor.value, hints.class_of(hint)
        if not isinstance(node, dict | Record):
            return self._mismatch(cursor, hint)
        key_hint, value_hint = (*typing.get_args(hint), Any)[0], hints.item_hint(hint, None)
        entries = cursor.entries
        if _is_structured(value_hint) and all(
            isinstance(e.value, TensorRef) for e in entries.values()
        ):
            entries = cursor.nested  # a flat file, whose structure is in its dotted names
        items = [
            (self._key(key, key_hint, cursor.path), self.build(entry, value_hint))
            for key, entry in entries.items()
        ]
        if any(isinstance(key, EnumMember) for key in entries) and len(
            {key() for key, _ in items}
        ) < len(items):
            self.ledger.refuse(
                cursor.path, "its keys clash without their enum class; pass it in types="
            )

        def build() -> Any:
            built = with_children(
                node if isinstance(node, dict) else {}, [(key(), value()) for key, value in items]
            )
            if isinstance(built, cls):
                return built
            return (
                defaultdict(_default_factory(value_hint), built)
                if cls is defaultdict
                else cls(built)
            )

        return build

    def _sequence(self, cursor: Cursor, hint: Any) -> Build:
        node, cls = cursor.value, hints.class_of(hint)
        if isinstance(node, set | frozenset):
            builds = [self._key(member, hints.item_hint(hint, 0), cursor.path) for member in node]
        elif (entries := _in_sequence(cursor)) is not None:
            builds = [
                self.build(entry, hints.item_hint(hint, n)) for n, entry in enumerate(entries)
            ]
        elif inspect.isabstract(cls) and isinstance(node, cls):
            return self._untyped(cursor)
        else:
            return self._mismatch(cursor, hint)
        arguments = typing.get_args(hint)
        if (
            cls is tuple
            and arguments
            and arguments[-1] is not Ellipsis
            and len(arguments) != len(builds)
        ):
            return self._refuse(cursor, f"expected {len(arguments)} items, found {len(builds)}")
        if isinstance(node, deque) and isinstance(node, cls):
            return lambda: deque([build() for build in builds], node.maxlen)
        if inspect.isabstract(cls):
            cls = type(node) if isinstance(node, _SEQUENCES) else list
        return lambda: cls([build() for build in builds])

    def _key(self, key: Any, hint: Any, path: Path) -> Build:
        if isinstance(key, str):
            if hint is Any or hint is str:
                return constant(key)
            if hint is int and key.isdecimal() and key == str(int(key)):
                return constant(int(key))
        # A key has no path of its own, so what it uses must not count for the values.
        apart = Ledger()
        build = self.fork(apart).build(Cursor(key, (*path, "<key>")), hint)
        self.ledger.problems += apart.problems
        return build

    def _scalar(self, cursor: Cursor, cls: type) -> Build:
        node = cursor.value
        if getattr(cls, "_is_protocol", False):
            return self._untyped(cursor)
        if issubclass(cls, PurePath) and isinstance(node, str | os.PathLike):
            return constant(node if isinstance(node, cls) else cls(node))
        if isinstance(node, EnumMember) and isinstance(node.value, cls):
            return self._untyped(cursor)
        if isinstance(node, (cls, _ALSO_ACCEPTED.get(cls, cls))):
            return self._untyped(cursor)
        if hasattr(cls, "state_dict") and children(node) is not None:
            why = f"a {cls.__name__} cannot be made from its state; make one and use load_into"
            return self._refuse(cursor, why)
        return self._mismatch(cursor, cls)

    def _mismatch(self, cursor: Cursor, hint: Any) -> Build:
        return self._refuse(cursor, f"expected {_hint_name(hint)}, found {describe(cursor.value)}")

    def _refuse(self, cursor: Cursor, why: str) -> Build:
        self.ledger.used.update(leaf.path for leaf in cursor.leaves())  # one complaint is enough
        return self.ledger.refuse(cursor.path, why)


def _built(builds: dict[str, Build]) -> dict[str, Any]:
    return {name: build() for name, build in builds.items()}


def _in_sequence(cursor: Cursor) -> list[Cursor] | None:
    """Give the items of a sequence, or of dotted names numbered from zero."""
    node = cursor.value
    if isinstance(node, _SEQUENCES) or (isinstance(node, Record) and node.is_tuple):
        return list(cursor.entries.values())
    numbers = list(map(str, range(len(cursor.nested))))
    if isinstance(node, dict) and numbers and set(numbers) == set(cursor.nested):
        return [cursor.nested[number] for number in numbers]
    return None


def _is_structured(hint: Any) -> bool:
    cls = hints.class_of(hints.unwrap(hint)[0])
    return hints.is_record(cls) or cls in (list, tuple, dict, abc.Sequence, abc.Mapping)


def _default_factory(value_hint: Any) -> Any:
    cls = hints.class_of(hints.unwrap(value_hint)[0])
    return cls if cls in (int, float, str, list, dict, set) else None


def _hint_name(hint: Any) -> str:
    cls = hints.class_of(hints.unwrap(hint)[0])
    return "None" if cls is type(None) else getattr(cls, "__name__", str(hint))
