"""Kiln's convolutions for PyTorch, with PyTorch's meaning for each argument."""

from kiln.torch._functional import (
    conv,
    conv_input_grad,
    conv_pair,
    conv_transpose,
    conv_weight_grad,
)
from kiln.torch._modules import accelerate
from kiln.torch._precompile import precompile

__all__ = [
    "accelerate",
    "conv",
    "conv_input_grad",
    "conv_pair",
    "conv_transpose",
    "conv_weight_grad",
    "precompile",
]
