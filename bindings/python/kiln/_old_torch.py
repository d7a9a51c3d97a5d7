"""Reads the tensors of a PyTorch that lacks DLPack's C interface, which came with 2.10."""

import sys
from typing import Any

_KINDS = {"bool": "b", "int": "i", "uint": "u", "float": "f"}
_FLOAT8_KINDS = {"float8_e4m3fn": "4", "float8_e5m2": "5"}  # Kiln's own letters: NumPy has none


class Interface:
    """A tensor's array interface, with its current stream, whatever its type and gradient."""

    def __init__(self, tensor: Any) -> None:  # noqa: ANN401
        self._tensor = tensor

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        tensor = self._tensor
        size = tensor.element_size()
        name = str(tensor.dtype).removeprefix("torch.")
        kind = _FLOAT8_KINDS.get(name) or _KINDS.get(name.rstrip("0123456789"), "V")
        return {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"<{kind}{size}",
            "shape": tensor.shape,
            "strides": [stride * size for stride in tensor.stride()],
            "stream": sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream or 1,
        }
