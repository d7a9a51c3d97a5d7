"""Turns kernel descriptions into pack.json, for the pack reader to check."""

import json
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from kiln._records import InvalidArgument

_POINTER = re.compile(r"(?:(?P<role>\w+)\s+)?(?P<type>[\w${}]+)\s*\*\s*(?:\[(?P<count>.+)\])?")


_DTYPE = re.compile(r"(bfloat|float|u?int)(\d+)")
_FLOAT8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def _static_value(value: object) -> int | str:
    """An integer, or a type's name. A dtype of NumPy, CuPy or PyTorch stands for its name."""
    if isinstance(value, str):
        return value
    if isinstance(value, SupportsIndex) and not isinstance(value, type):
        return int(value)
    name = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    if match := _DTYPE.fullmatch(name):
        return ("bf" if match[1] == "bfloat" else match[1][0]) + match[2]
    if name in _FLOAT8:
        return _FLOAT8[name]
    if name.rstrip("_") == "bool":
        return "bool"
    raise TypeError(f"a template argument is an integer, a dtype or a type's name, not {value!r}")


def spell_values(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(_static_value(value)) for name, value in values.items()}


def _choices(name: str, given: object) -> dict[str, Any]:
    """Expands one value, or a list whose first is the default."""
    listed = given if isinstance(given, list | tuple | range) else [given]
    values = [_static_value(value) for value in listed]
    if not values:
        raise InvalidArgument(f"'{name}' needs at least one value")
    return {"name": name, "values": values, "default": values[0]}


def _param(name: str, form: str | Mapping[str, Any]) -> dict[str, Any]:
    """Expands the short form "[role] type*[count]". A pointer is inout unless it says otherwise."""
    if not isinstance(form, str):
        return {"name": name, **form}
    match = _POINTER.fullmatch(form.strip())
    if match is None:
        return {"name": name, "type": form}
    role = "input" if match["role"] == "const" else match["role"] or "inout"
    count = {"count": match["count"]} if match["count"] else {}
    return {"name": name, "type": match["type"] + "*", "role": role, **count}


def _kernel(description: str | Mapping[str, Any]) -> dict[str, Any]:
    kernel: dict[str, Any] = (
        {"name": description} if isinstance(description, str) else dict(description)
    )
    if code := kernel.keys() & {"source", "images", "options", "include_dirs", "libraries", "link"}:
        raise InvalidArgument(f"{', '.join(sorted(code))} belongs to the pack, not to one kernel")
    for key, expand in (("params", _param), ("templates", _choices), ("tunables", _choices)):
        if isinstance(kernel.get(key), Mapping):
            kernel[key] = [expand(*item) for item in kernel[key].items()]
    for axes in kernel.keys() & {"grid", "block", "cluster", "constraints", "problem_size"}:
        if not isinstance(kernel[axes], list | tuple):
            kernel[axes] = [kernel[axes]]
    return {**kernel, "source": "outline.cu"}


def outline(kernels: Iterable[str | Mapping[str, Any]]) -> dict[str, str]:
    """The files of a pack that describes `kernels`, and has no code."""
    listed = [kernels] if isinstance(kernels, str | Mapping) else kernels
    manifest = {"format": 1, "kernels": [_kernel(kernel) for kernel in listed]}
    return {"pack.json": json.dumps(manifest, default=operator.index), "outline.cu": "\n"}
