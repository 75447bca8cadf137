"""Values as JSON: exactly, for the store, and canonically, for keys.

JSON's own types stand for themselves. Anything else is `{"$": tag, "v": payload}`. Both forms are promises: records
must open, and keys must hash the same, in every later release.
"""

import base64
import dataclasses
import datetime as dt
import enum
import hashlib
import json
import math
import uuid
import weakref
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from zoneinfo import ZoneInfo

from .._runtime.names import full_name, loaded_module

MAX_DEPTH = 64
MAX_BYTES = 8 * 2**20  # text and bytes count by their length, and each item of a container counts 8
_TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB"

_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("float", repr, float),
    bytes: ("bytes", lambda v: base64.b64encode(v).decode(), base64.b64decode),
    bytearray: ("bytearray", lambda v: base64.b64encode(v).decode(), lambda v: bytearray(base64.b64decode(v))),
    Decimal: ("decimal", str, Decimal),
    uuid.UUID: ("uuid", str, uuid.UUID),
    dt.date: ("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: ("time", dt.time.isoformat, dt.time.fromisoformat),
    dt.timedelta: ("timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda v: dt.timedelta(*v)),
    type(Path()): ("path", PurePath.as_posix, Path),
}
_WEIGHTS: dict[type, int] = {str: 1, bytes: 1, bytearray: 1, list: 8, tuple: 8, set: 8, frozenset: 8, dict: 8}
_READERS = {tag: read for tag, _, read in _SCALARS.values()}
_TEXT = frozenset({str})
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
# Classes that were defined inside a function can't be found by name.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_sorted_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, sort_keys=True).encode


class Changed(LookupError):
    """A stored value no longer fits its class."""

    def __init__(self, name: str, how: str) -> None:
        super().__init__(f"the class {name} {how}")


def _is_a_model(kind: type) -> bool:
    """One of pydantic 2, which is not imported."""
    return hasattr(kind, "__pydantic_generic_metadata__") and hasattr(kind, "model_fields")


class Encoder:
    """Encodes values so that they come back equal and of the same type."""

    room: float = MAX_BYTES
    atoms: frozenset[type] = frozenset({int, bool, type(None)})  # items that need no look of their own

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _WEIGHTS:
            self.room -= len(value) * _WEIGHTS[kind]
            if self.room < 0:
                raise ValueError(_TOO_LARGE)
        if value is None or kind is str or kind is int or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if kind is list:
            return [item if type(item) in self.atoms else self.encode(item, depth + 1) for item in value]
        if kind is dict and "$" not in value and _TEXT.issuperset(map(type, value)):
            return self.fields(value, depth + 1)
        tag, payload = self.tagged(value, kind, depth + 1)
        return {"$": tag, "v": payload}

    def fields(self, values: dict[str, Any], depth: int) -> dict[str, Any]:
        self.room -= sum(map(len, values))
        if self.room < 0:
            raise ValueError(_TOO_LARGE)
        return {name: item if type(item) in self.atoms else self.encode(item, depth) for name, item in values.items()}

    def tagged(self, value: Any, kind: type, depth: int) -> tuple[str, Any]:
        if kind in _SCALARS and not (kind is dt.time and value.tzinfo and value.utcoffset() is None):
            tag, write, _ = _SCALARS[kind]
            return tag, write(value)
        if kind is dt.datetime:
            return "datetime", [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]
        if kind is dict:
            return "dict", [self.encode(list(pair), depth - 1) for pair in value.items()]
        if kind in _COLLECTIONS.values():
            return kind.__name__, [self.encode(item, depth) for item in value]
        name = full_name(kind, ":")
        if isinstance(value, enum.Enum):
            _classes[name] = kind
            return "enum", [name, value.value if isinstance(value, enum.Flag) else value.name]
        if dataclasses.is_dataclass(kind) and not isinstance(value, dict | list | tuple | set | str | int):
            _classes[name] = kind
            fields = {it.name: getattr(value, it.name, it) for it in dataclasses.fields(value)}
            return "dataclass", [name, self.fields(fields, depth), self.fields(self.extras(value, fields), depth)]
        if _is_a_model(kind):
            origin = kind.__pydantic_generic_metadata__["origin"] or kind  # type: ignore[attr-defined]
            names = [name, full_name(origin, ":")]
            _classes.update(zip(names, (kind, origin), strict=True))
            return "pydantic", [names, self.model_state(value, depth)]
        return self.foreign(value)

    def model_state(self, value: Any, depth: int) -> dict[str, Any]:
        fields = {name: item for name, item in vars(value).items() if name in type(value).model_fields}
        return {
            "fields": self.encode(fields, depth - 1),
            "given": sorted(value.model_fields_set),
            "extra": self.encode(value.__pydantic_extra__, depth - 1),
            "private": self.encode(value.__pydantic_private__, depth - 1),
        }

    def extras(self, value: Any, fields: dict[str, Any]) -> dict[str, Any]:
        """What a dataclass has worked out for itself."""
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}

    def foreign(self, value: Any) -> tuple[str, Any]:
        raise TypeError(f"the type {type(value).__name__} has no stable form")


class _Canonical(Encoder):
    """Encodes equal values of one type alike, whatever their order, precision or time zone."""

    room = math.inf
    atoms = Encoder.atoms | _TEXT

    def __init__(self, opaque: list[Any] | None) -> None:
        self.opaque = opaque

    def fields(self, values: dict[str, Any], depth: int) -> dict[str, Any]:
        atoms, items = self.atoms, values.items() if self.opaque is None else sorted(values.items())
        return {name: item if type(item) in atoms else self.encode(item, depth) for name, item in items}

    def tagged(self, value: Any, kind: type, depth: int) -> tuple[str, Any]:
        if kind is Decimal and value.is_finite():
            sign, digits, exponent = value.as_tuple()
            figures = "".join(map(str, digits)).rstrip("0")
            return "decimal", [sign, figures, exponent + len(digits) - len(figures)] if figures else 0
        if kind is dt.datetime and value.utcoffset() is not None:
            value = value.astimezone(dt.UTC)
        if kind is not dict and isinstance(value, dict) and not dataclasses.is_dataclass(kind):
            return "mapping", self.encode(dict(value), depth)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            kind = tuple
        if hasattr(kind, "model_dump"):  # pydantic
            return "model", [full_name(kind, ":"), self.encode(value.model_dump(), depth)]
        tag, payload = super().tagged(value, kind, depth)
        return tag, sorted(payload, key=_sorted_dumps) if kind in (dict, set, frozenset) else payload

    def extras(self, value: Any, fields: dict[str, Any]) -> dict[str, Any]:
        return {}

    def foreign(self, value: Any) -> tuple[str, Any]:
        if self.opaque is None:
            return super().foreign(value)
        self.opaque.append(value)
        return "opaque", full_name(type(value))


def canonical(value: Any, opaque: list[Any] | None = None) -> Any:
    """With `opaque`, nothing is refused: what has no stable form is put there, and only its type is encoded."""
    if type(value) in _Canonical.atoms:
        return value
    encoder = _Canonical(opaque)
    try:
        return encoder.encode(value)
    except ValueError:
        if opaque is None:
            raise
        return encoder.foreign(value)


def digest(encoded: Any) -> str:
    """A hash in the shape of a UUID, which every API that takes keys accepts."""
    raw = bytearray(hashlib.sha256(_sorted_dumps(encoded).encode()).digest()[:16])
    raw[6], raw[8] = raw[6] & 0x0F | 0x80, raw[8] & 0x3F | 0x80  # RFC 9562, version 8
    return as_uuid(raw)


def as_uuid(raw: bytearray) -> str:
    text = raw.hex()
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def decode(data: Any) -> Any:
    if type(data) is list:
        return [decode(item) for item in data]
    if type(data) is not dict:
        return data
    if "$" not in data:
        return {name: decode(item) for name, item in data.items()}
    tag, payload = data["$"], data["v"]
    if tag in _READERS:
        return _READERS[tag](payload)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(payload))
    if tag == "dict":
        return dict(decode(payload))
    if tag not in _COMPOUNDS:
        raise Changed(repr(tag), "is not one that this release of retry-policy stores")
    return _COMPOUNDS[tag](*payload)


def _datetime(text: str, zone: str | None, fold: int) -> dt.datetime:
    value = dt.datetime.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


def _class(name: str, wanted: Callable[[type], bool]) -> Any:
    module, _, path = name.partition(":")
    found: Any = loaded_module(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    found = found or _classes.get(name)
    if not (isinstance(found, type) and wanted(found)):
        raise Changed(name, "is gone, or its module is not imported")
    return found


def _enum(name: str, member: str | int) -> Any:
    kind = _class(name, lambda kind: issubclass(kind, enum.Enum))
    if isinstance(member, str) and member not in kind.__members__:
        raise Changed(name, f"has no member {member} any more")
    return kind[member] if isinstance(member, str) else kind(member)


def _dataclass(name: str, stored: dict[str, Any], extras: dict[str, Any]) -> Any:
    kind = _class(name, dataclasses.is_dataclass)
    state = decode(stored)
    if gone := state.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise Changed(name, f"has no field {min(gone)} any more")
    for field in dataclasses.fields(kind):
        if field.name not in state and field.default_factory is not dataclasses.MISSING:
            state[field.name] = field.default_factory()
        elif state.setdefault(field.name, field.default) is dataclasses.MISSING:
            raise Changed(name, f"has a new field, {field.name}, with no default")
    # __init__ is skipped: __post_init__ has had its say already, and might change the values again.
    value = object.__new__(kind)
    for attribute, item in (state | decode(extras)).items():
        object.__setattr__(value, attribute, item)
    return value


def _model(names: list[str], stored: dict[str, Any]) -> Any:
    try:
        kind = _class(names[0], _is_a_model)
    except Changed:  # `Page[Item]` exists only once something has written that
        kind = _class(names[1], _is_a_model)
    state = decode(stored["fields"])
    if gone := state.keys() - kind.model_fields.keys():
        raise Changed(names[0], f"has no field {min(gone)} any more")
    for name, field in kind.model_fields.items():
        if name not in state and field.is_required():
            raise Changed(names[0], f"has a new field, {name}, with no default")
        if name not in state:
            state[name] = field.get_default(call_default_factory=True, validated_data=state)
    # Validators are skipped, as __post_init__ is.
    value = object.__new__(kind)
    object.__setattr__(value, "__dict__", state)
    object.__setattr__(value, "__pydantic_fields_set__", set(stored["given"]))
    object.__setattr__(value, "__pydantic_extra__", decode(stored["extra"]))
    object.__setattr__(value, "__pydantic_private__", decode(stored["private"]))
    return value


_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "datetime": _datetime,
    "enum": _enum,
    "dataclass": _dataclass,
    "pydantic": _model,
}
