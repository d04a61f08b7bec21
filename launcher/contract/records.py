"""Named tuples to JSON data and back.

Unknown keys are dropped and missing ones take their defaults, so a record may gain fields between releases.
"""

from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")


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


def from_data(kind: type[T], data: Any) -> T:
    return cast(T, _build(kind, data))


def _build(kind: Any, data: Any) -> Any:
    if data is None or isinstance(data, (str, int, float)):
        return data
    if hasattr(kind, "_fields"):
        types = kind.__annotations__
        return kind(**{name: _build(types[name], item) for name, item in data.items() if name in types})
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return _build(arguments[0], data)
    if origin in (tuple, list):
        return origin(_build(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _build(arguments[1], item) for key, item in data.items()}
    return data
