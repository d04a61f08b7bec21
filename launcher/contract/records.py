"""Named tuples to JSON data and back.

Unknown keys are dropped and missing ones take their defaults, so a record may gain fields between releases.
Annotations are read as they stand, so a module with records must not use `from __future__ import annotations`.
"""

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, Callable, Literal, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
Decoder = Callable[[Any, bytes], Any]  # takes JSON data, and the raw bytes of the frame that it came in

_UNIONS = (Union, getattr(types, "UnionType", Union))


def to_data(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "_fields"):
        return {name: to_data(item) for name, item in zip(value._fields, value)}
    if isinstance(value, (list, tuple)):
        return [to_data(item) for item in value]
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    return value


def from_data(kind: type[T], data: object) -> T:
    """Builds a `kind` from JSON data, or raises ValueError if the data has another shape."""
    return cast(T, decoder(cast(Any, kind))(data, b""))


@functools.cache
def decoder(kind: Any) -> Decoder:
    """Makes the function that checks JSON data against an annotation and builds the value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return lambda data, blob: data
    if kind in (None, type(None)):
        return _scalar(type(None))
    if kind in (str, int, bool):
        return _scalar(kind)
    if kind is float:
        return _scalar(float, int)
    if kind is bytes:
        return _bytes
    if origin is Literal:  # a later release may have added words, so only their type is checked
        return _scalar(*map(type, arguments))
    if origin in _UNIONS:
        return _union(arguments)
    if origin is tuple and arguments[-1] is not ...:
        return _row([decoder(each) for each in arguments])
    if origin in (tuple, list, Sequence):
        return _sequence(list if origin is list else tuple, decoder(arguments[0]))
    if origin in (dict, Mapping):
        return _mapping(decoder(arguments[1]))
    if hasattr(kind, "_fields"):
        return _record(kind)
    raise TypeError(f"{kind!r} cannot be read from JSON")


def _mismatch(wanted: str, data: object) -> ValueError:
    # The value is left out, because it may be a secret.
    return ValueError(f"expected {wanted}, got {type(data).__name__}")


def _scalar(*kinds: type) -> Decoder:
    def decode(data: Any, blob: bytes) -> Any:
        if not isinstance(data, kinds):
            raise _mismatch(kinds[0].__name__, data)
        return data

    return decode


def _bytes(data: Any, blob: bytes) -> bytes:
    """Cuts out the part of the frame's raw bytes that `framing.pack` pointed to."""
    try:
        start, end = data
        return blob[start:end]
    except (TypeError, ValueError):
        raise _mismatch("bytes", data) from None


def _union(kinds: Sequence[Any]) -> Decoder:
    optional = type(None) in kinds
    *others, last = (decoder(kind) for kind in kinds if kind is not type(None))

    def decode(data: Any, blob: bytes) -> Any:
        if data is None and optional:
            return None
        for other in others:
            try:
                return other(data, blob)
            except ValueError:
                continue
        return last(data, blob)

    return decode


def _row(items: Sequence[Decoder]) -> Decoder:
    def decode(data: Any, blob: bytes) -> Any:
        if not isinstance(data, list) or len(data) != len(items):
            raise _mismatch(f"a list of {len(items)}", data)
        return tuple([item(each, blob) for item, each in zip(items, data)])

    return decode


def _sequence(make: Callable[[Any], Any], item: Decoder) -> Decoder:
    def decode(data: Any, blob: bytes) -> Any:
        if not isinstance(data, list):
            raise _mismatch("list", data)
        return make([item(each, blob) for each in data])

    return decode


def _mapping(item: Decoder) -> Decoder:
    def decode(data: Any, blob: bytes) -> Any:
        if not isinstance(data, dict):
            raise _mismatch("dict", data)
        return {key: item(each, blob) for key, each in data.items()}

    return decode


def _record(kind: Any) -> Decoder:
    """Reads a stored record by its keys. In a frame, where both ends run the same code, it is a list of its fields."""
    fields = {name: decoder(kind.__annotations__[name]) for name in kind._fields}
    row = _row(list(fields.values()))

    def decode(data: Any, blob: bytes) -> Any:
        if isinstance(data, list):
            return kind._make(row(data, blob))
        if not isinstance(data, dict):
            raise _mismatch(kind.__name__, data)
        values = {}
        for name, field in fields.items():
            if name in data:
                try:
                    values[name] = field(data[name], blob)
                except ValueError as error:
                    raise ValueError(f"{kind.__name__}.{name}: {error}") from None
            elif name not in kind._field_defaults:
                raise ValueError(f"{kind.__name__}.{name} is missing")
        return kind(**values)

    return decode
