"""Turns kernel descriptions into pack.json, for the pack reader to check."""

import json
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kiln._records import InvalidArgument

_POINTER = re.compile(r"(?:(?P<role>\w+)\s+)?(?P<type>\w+)\s*\*\s*(?:\[(?P<count>.+)\])?")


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
    if code := kernel.keys() & {"source", "images", "options", "include_dirs"}:
        raise InvalidArgument(f"{', '.join(sorted(code))} belongs to the pack, not to one kernel")
    if isinstance(kernel.get("params"), Mapping):
        kernel["params"] = [_param(*item) for item in kernel["params"].items()]
    for axes in kernel.keys() & {"grid", "block", "cluster"}:
        if not isinstance(kernel[axes], list | tuple):
            kernel[axes] = [kernel[axes]]
    return {**kernel, "source": "outline.cu"}


def outline(kernels: Iterable[str | Mapping[str, Any]]) -> dict[str, str]:
    """The files of a pack that describes `kernels`, and has no code."""
    listed = [kernels] if isinstance(kernels, str | Mapping) else kernels
    manifest = {"format": 1, "kernels": [_kernel(kernel) for kernel in listed]}
    return {"pack.json": json.dumps(manifest, default=operator.index), "outline.cu": "\n"}
