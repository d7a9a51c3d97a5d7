"""Kiln's convolutions for PyTorch: `enable()` moves every one in the process."""

import torch

if torch.__version__ < (2, 10):
    raise ImportError(f"kiln.torch needs PyTorch 2.10 or later, but this is {torch.__version__}")

from kiln.torch._functional import (
    conv,
    conv_input_grad,
    conv_pair,
    conv_transpose,
    conv_weight_grad,
)
from kiln.torch._modules import accelerate
from kiln.torch._precompile import precompile
from kiln.torch._report import Fusion, Report, Row, report
from kiln.torch._route import disable, enable, enabled, export_pack, wait

__all__ = [
    "Fusion",
    "Report",
    "Row",
    "accelerate",
    "conv",
    "conv_input_grad",
    "conv_pair",
    "conv_transpose",
    "conv_weight_grad",
    "disable",
    "enable",
    "enabled",
    "export_pack",
    "precompile",
    "report",
    "wait",
]
