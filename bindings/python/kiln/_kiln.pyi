from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, SupportsInt, TypeAlias, final

from kiln._records import (
    Candidate,
    Compiled,
    DeviceInfo,
    Found,
    KernelStatistics,
    Library,
    Resources,
    Statistics,
    Trial,
    Tuned,
    Variable,
)
from kiln.conv import Options, Problem, Scalars, Window

_Path: TypeAlias = str | PathLike[str]
_Sizes: TypeAlias = int | Sequence[int]
_Kernels: TypeAlias = Sequence[str | Mapping[str, Any]]
_Values: TypeAlias = Mapping[str, object]
# A handle, or a stream of PyTorch, CuPy or the __cuda_stream__ protocol.
_Stream: TypeAlias = object

__version__: str

def is_unchanged(before: Pack, now: Pack, name: str) -> bool: ...
def device_count() -> int: ...
def device_info(device: int | str = 0) -> DeviceInfo: ...
def driver_info() -> Library | None: ...
def compiler_info() -> Library | None: ...
def set_log_level(level: str) -> None: ...
def synchronize(stream: _Stream = None) -> None: ...
def add_graph_node(
    graph: SupportsInt,
    dependencies: Sequence[SupportsInt],
    work: Callable[[int], object],
    *,
    stream: _Stream = None,
) -> int: ...
def update_graph_node(
    node: SupportsInt,
    work: Callable[[int], object],
    *,
    instance: SupportsInt | None = None,
    stream: _Stream = None,
) -> None: ...

@final
class Pack:
    @staticmethod
    def open(path: _Path) -> Pack: ...
    @staticmethod
    def from_source(
        source: str,
        kernels: _Kernels,
        *,
        name: str = "kernel.cu",
        options: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        include_dirs: Sequence[_Path] = (),
        link: Mapping[str, str | bytes] | None = None,
    ) -> Pack: ...
    @staticmethod
    def from_image(image: bytes, kernels: _Kernels) -> Pack: ...
    @staticmethod
    def from_memory(files: Mapping[str, bytes]) -> Pack: ...
    def specialize(self, name: str, values: _Values) -> Pack: ...
    @property
    def names(self) -> list[str]: ...
    @property
    def origin(self) -> str: ...

@final
class TensorMap:
    @staticmethod
    def tiled(
        array: object,
        box: _Sizes,
        *,
        steps: _Sizes | None = None,
        swizzle: int = 0,
        l2_promotion: int = 128,
        round_to_tf32: bool = False,
    ) -> TensorMap: ...
    @staticmethod
    def im2col(
        array: object,
        *,
        pixels: int,
        channels: int,
        lower: _Sizes,
        upper: _Sizes,
        steps: _Sizes | None = None,
        swizzle: int = 0,
        l2_promotion: int = 128,
        round_to_tf32: bool = False,
    ) -> TensorMap: ...
    def __bytes__(self) -> bytes: ...

@final
class BoundLaunch:
    def __call__(self, stream: _Stream = None) -> None: ...

@final
class Kernel:
    def __call__(
        self,
        *args: object,
        grid: _Sizes | None = None,
        block: _Sizes | None = None,
        shared: int | None = None,
        cluster: _Sizes | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def bind(
        self,
        *args: object,
        grid: _Sizes | None = None,
        block: _Sizes | None = None,
        shared: int | None = None,
        cluster: _Sizes | None = None,
        stream: _Stream = None,
    ) -> BoundLaunch: ...
    def workspace_sizes(
        self, *scalars: object, grid: _Sizes | None = None, stream: _Stream = None
    ) -> list[int]: ...
    def preload(self, stream: _Stream = None) -> None: ...
    def resources(self, stream: _Stream = None) -> Resources: ...
    def ptx(self, stream: _Stream = None) -> str: ...
    def sass(self, stream: _Stream = None) -> str: ...
    def write_variable(self, name: str, data: object, stream: _Stream = None) -> None: ...
    def read_variable(self, name: str, stream: _Stream = None) -> bytes: ...
    def variables(self, stream: _Stream = None) -> dict[str, Variable]: ...
    @property
    def name(self) -> str: ...
    @property
    def pack(self) -> Pack: ...

class Manager:
    def __init__(
        self,
        *,
        device: int = 0,
        debug: bool | Literal["full"] | None = None,
        cache_dir: _Path | None = None,
        cache_max: int | None = None,
        pack_path: Sequence[_Path] | None = None,
        jit: bool | None = None,
        tune: bool | None = None,
        dump_dir: _Path | None = None,
        dump_max: int | None = None,
        max_modules: int | None = None,
        nvtx: bool | None = None,
        compile_threads: int = 0,
        cache_path: Sequence[_Path] | None = None,
    ) -> None: ...
    def get(
        self,
        pack: Pack,
        name: str,
        values: _Values | None = None,
        *,
        defer: bool = False,
        reload: bool = False,
    ) -> Kernel: ...
    def compile(self, pack: Pack, name: str, arch: str) -> Compiled: ...
    def tune(
        self,
        pack: Pack,
        name: str,
        *args: object,
        values: _Values | None = None,
        budget_seconds: float = ...,
        tolerance: float | None = None,
        record: bool = True,
        progress: Callable[[int, int], object] | None = None,
        stream: _Stream = None,
    ) -> list[Trial]: ...
    def choose(
        self,
        pack: Pack,
        name: str,
        *args: object,
        values: _Values | None = None,
        stream: _Stream = None,
    ) -> Tuned: ...
    def preload(self, pack: Pack, stream: _Stream = None) -> None: ...
    def trim(self, keep: int | None = None, stream: _Stream = None) -> int: ...
    def export_pack(self, folder: _Path) -> None: ...
    def statistics(self) -> Statistics: ...
    def kernel_statistics(self) -> list[KernelStatistics]: ...
    def statistics_json(self) -> str: ...

class Plan:
    def __init__(
        self,
        problem: Problem,
        options: Options | None = None,
        *,
        manager: Manager | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def execute(
        self,
        *,
        stream: _Stream = None,
        scalars: Scalars | None = None,
        second: Scalars | None = None,
        **operands: object,
    ) -> None: ...
    def workspace_size(self, **operands: object) -> int: ...
    def describe(self) -> str: ...
    @property
    def name(self) -> str: ...

class Collection:
    def __len__(self) -> int: ...
    def check(self) -> None: ...

class Route:
    @staticmethod
    def attach(version: str, emulated: bool = False) -> None: ...
    @staticmethod
    def replace_aten_kernels() -> None: ...
    @staticmethod
    def restore_aten_kernels() -> None: ...
    @staticmethod
    def demand_everywhere(demand: int, /) -> None: ...
    @staticmethod
    def demand_on_this_thread(demand: int, /) -> None: ...
    @staticmethod
    def collect_on_this_thread(into: Collection | None) -> None: ...
    @staticmethod
    def settle() -> bool: ...
    @staticmethod
    def served_device() -> str: ...
    @staticmethod
    def prepare(call: Sequence[object], sizes_vary: bool) -> None: ...
    @staticmethod
    def doubt_about(call: Sequence[object]) -> str: ...
    @staticmethod
    def estimate_us(call: Sequence[object]) -> float: ...
    @staticmethod
    def report() -> list[tuple[str, str, str, bool, int, int, str, bytes]]: ...
    @staticmethod
    def export_pack(folder: _Path, /) -> None: ...
    @staticmethod
    def raise_operator_error() -> None: ...
    @staticmethod
    def shut_down() -> None: ...

def compile_async(
    plans: Sequence[Plan], *, manager: Manager | None = None, stream: _Stream = None
) -> None: ...
def preload(
    plans: Sequence[Plan], *, manager: Manager | None = None, stream: _Stream = None
) -> None: ...
def list_algorithms(problem: Problem, options: Options | None = None) -> dict[str, str | None]: ...
def rank(problem: Problem, options: Options | None = None) -> list[Candidate]: ...
def find(
    problem: Problem,
    options: Options | None = None,
    *,
    max_candidates: int = ...,
    record: bool = True,
    manager: Manager | None = None,
    stream: _Stream = None,
) -> list[Found]: ...
def layout_of(array: object) -> tuple[str, tuple[int, ...], tuple[int, ...]]: ...
def list_operands(
    problem: Problem,
) -> list[tuple[str, Literal["input", "output"], tuple[str, tuple[int, ...], tuple[int, ...]]]]: ...
def output_shape(x: Sequence[int], w: Sequence[int], window: Window) -> tuple[int, ...]: ...
def transposed_shape(
    y: Sequence[int], w: Sequence[int], window: Window, output_padding: _Sizes = 0
) -> tuple[int, ...]: ...
