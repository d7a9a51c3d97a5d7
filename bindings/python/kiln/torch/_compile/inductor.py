"""Every private name of PyTorch's compiler that the backend uses, and how its versions differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import config, custom_graph_pass, ir
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.utils import convert_shape_to_inductor as expressions
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "CustomGraphPass",
    "OpOverload",
    "compile_fx",
    "config",
    "free_unbacked_symbols",
    "get_hash_for_files",
    "lowerings",
    "select_decomp_table",
    "statically_known_true",
    "without_modes",
]

Buffer = Any  # a tensor in Inductor's IR
Pass = Callable[[fx.Graph], None]

_TRACEABLE = FloorDiv, Max, Min, Mod, PythonMod


def settings_for(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """As Inductor's own backend reads and checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def writes_python(settings: Mapping[str, Any]) -> bool:
    """Whether the module that calls the kernels will be in Python."""
    names = "cpp_wrapper", "fx_wrapper"
    return not any(settings.get(name, getattr(config, name)) for name in names)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


class Decompositions(dict[Any, Any]):
    """Inductor's, but for the operators of these names."""

    def __init__(self, kept_whole: Sequence[str]) -> None:
        rules = select_decomp_table().items()
        super().__init__((key, rule) for key, rule in rules if str(key) not in kept_whole)
        self.kept_whole = kept_whole

    def __reduce__(self) -> tuple[Any, ...]:
        """Newer versions pickle it into the caches' keys, and some rules can't be pickled."""
        return Decompositions, (self.kept_whole,)


class _Chain(CustomGraphPass):
    def __init__(self, *passes: Any) -> None:  # noqa: ANN401
        self.passes = passes

    def __call__(self, graph: fx.Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> object:
        ids = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.passes]
        return tuple(ids) if all(ids) else None


def add_pass(settings: dict[str, Any], name: str, ours: CustomGraphPass) -> None:
    """After the program's own, if it has one."""
    theirs = settings.get(name, getattr(config, name))
    if not theirs:
        settings[name] = ours
    elif hasattr(custom_graph_pass, "get_custom_graph_passes"):  # this version takes a list
        settings[name] = [*custom_graph_pass.get_custom_graph_passes(theirs), ours]
    else:
        settings[name] = _Chain(theirs, ours)


def with_fakes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    """Calls it on the fake tensors of the nodes among its arguments."""
    args, kwargs = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    with detect_fake_mode(args), enable_python_dispatcher():
        return function(*args, **kwargs)


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")


def is_view(node: fx.Node) -> bool:
    """Or a list of views. Inductor treats a reshape as one."""
    unmarked = node.target is torch.ops.aten._unsafe_view.default
    return unmarked or (isinstance(node.target, OpOverload) and bool(node.target.is_view))


def can_view(tensor: Tensor, shape: Sequence[int]) -> bool:
    return bool(torch._C._is_alias_of(tensor.reshape(shape), tensor))


def may_mutate(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, HigherOrderOperator)


def may_be_partitioned(graph: fx.Graph) -> bool:
    """Into several CUDA graphs, with what they can't capture in between."""
    if not (config.graph_partition and config.triton.cudagraphs):
        return bool(config.graph_partition and config.custom_should_partition_ops)
    values = [node.meta.get("val") for node in graph.nodes]
    return bool(
        config.custom_should_partition_ops
        or config.triton.cudagraph_skip_dynamic_graphs
        or len({value.device for value in values if isinstance(value, Tensor)}) > 1
        or any(isinstance(node.target, HigherOrderOperator) for node in graph.nodes)
        or get_first_incompatible_cudagraph_node(graph.owning_module)
    )


def sizes_depend_on_data(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def is_erased(node: fx.Node) -> bool:
    return bool(node._erased)


def _is_arithmetic(term: Any, symbols: Collection[Any]) -> bool:  # noqa: ANN401
    if not term.args:
        return bool(term.is_Integer or term in symbols)
    known = term.is_Add or term.is_Mul or term.is_Pow or isinstance(term, _TRACEABLE)
    return bool(known and term.is_integer) and all(_is_arithmetic(t, symbols) for t in term.args)


def trace_size(size: torch.SymInt, symbols: Mapping[Any, fx.Proxy]) -> fx.Node | None:
    """Adds the nodes that compute it from these symbols, if it is plain integer arithmetic.

    Much else can't be traced, such as the rounding after a fractional scale factor.
    """
    if not _is_arithmetic(size.node.expr, symbols):
        return None
    traced = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
    return traced.node if isinstance(traced, fx.Proxy) else None


def keep_unpadded(node: fx.Node) -> None:
    node.meta["dislike_padding"] = True


def hint(size: Any) -> int:  # noqa: ANN401
    """The value that a size has in the call that is being compiled."""
    if isinstance(size, torch.SymInt):
        return int(size.node.hint)
    if isinstance(size, int):
        return size
    sizes = V.graph.sizevars
    return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(size))


def another_example(size: Any) -> Any:  # noqa: ANN401
    """Its value if every symbol were larger than in that call, each by its own amount."""
    if not isinstance(size, (torch.SymInt, torch.SymFloat)):
        return size
    sizes = size.node.shape_env
    hints = getattr(sizes, "backed_var_to_val", None) or sizes.var_to_val
    larger = {symbol: value + 101 * i for i, (symbol, value) in enumerate(hints.items(), 1)}
    return size.node.pytype(size.node.expr.xreplace(larger))


def lowering_of(operator: OpOverload) -> Callable[[Callable[..., Any]], Any]:
    return register_lowering(operator, type_promotion_kind=None)


def as_target(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a lowering be a node's target, once the graph is past the caches."""
    lowering._inductor_lowering_function = True  # type: ignore[attr-defined]
    return lowering


def current_node() -> fx.Node:
    return V.graph.current_node


def constant(node: fx.Node) -> Buffer:
    """Inductor would write a short vector anew at each call, with a kernel."""
    return V.graph.add_tensor_constant(attrgetter(node.target)(V.graph.module), node.target)


def realized(buffer: Buffer, channels_last: bool) -> Buffer:
    """In memory, with its axes in that order. One that is yet to be computed needs no copy."""
    rank = len(buffer.get_size())
    buffer.realize()
    if rank < 3:
        buffer = ir.ExternKernel.require_contiguous(buffer)
    else:
        ranks = [rank - 1, 0, *range(rank - 2, 0, -1)] if channels_last else range(rank)[::-1]
        buffer = ir.ExternKernel.require_stride_order(buffer, list(ranks))
    buffer = ir.ExternKernel.realize_input(buffer)
    ir.as_storage_and_layout(buffer, freeze=True)
    return buffer


def fixed_layout(like: Tensor, strides: Sequence[Any]) -> Any:  # noqa: ANN401
    return ir.FixedLayout(like.device, like.dtype, expressions(like.shape), expressions(strides))


def _write_at_top(wrapper: Any, line: str) -> None:  # noqa: ANN401
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    wrapper.add_import_once(line)


class OutCall(NamedTuple):
    """operator(inputs, results, text), on results that Inductor allocates."""

    operator: OpOverload
    inputs: Sequence[Buffer]
    layouts: Sequence[Any]
    text: str
    overwrites: int | None  # the input whose memory the first result may take, if it is done with


class _FurtherResult(ir.InputsKernel):
    """No operation of its own. Inductor takes a buffer of this class to be in memory."""

    def __init__(self, layout: Any, producer: Buffer) -> None:  # noqa: ANN401
        super().__init__(name=None, layout=layout, inputs=[])
        self.producer = producer
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Buffer:
        return self.producer

    def get_operation_name(self) -> str:
        return str(self.producer.get_operation_name())

    def should_allocate(self) -> bool:
        return False


class _OutCall(ir.ExternKernel):
    """Inductor's own out variants have one result. Stating the others as mutations of empty
    buffers won't do: its scheduler can then move a reader ahead of the call."""

    def __init__(self, call: OutCall) -> None:
        super().__init__(None, call.layouts[0], self.unwrap_storage(call.inputs))
        self.operator, self.text, self.overwrites = call.operator, call.text, call.overwrites
        self.name = V.graph.register_buffer(self)
        self.further = [_FurtherResult(layout, self) for layout in call.layouts[1:]]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[Buffer]:
        return [self, *self.further]

    def should_allocate(self) -> bool:
        return False  # codegen() does, since Inductor would skip a result that nothing reads

    def _can_overwrite(self, old: Buffer, wrapper: Any) -> bool:  # noqa: ANN401
        name = old.get_name()
        return bool(
            isinstance(old, (ir.ComputedBuffer, _OutCall, _FurtherResult))
            and type(old.layout) is type(self.layout) is ir.FixedLayout
            and old.layout == self.layout
            and [each.get_name() for each in self.inputs].count(name) == 1
            and name in V.graph.scheduler.current_node.last_usage
            and name not in V.graph.mutated_buffers
            and name in wrapper.allocated
            and wrapper.can_reuse(old)
        )

    def codegen(self, wrapper: Any) -> None:  # noqa: ANN401
        inputs, results = list(self.inputs), self.get_outputs()
        unread = [each for each in results if each.name in V.graph.removed_buffers]
        V.graph.removed_buffers.difference_update(each.name for each in unread)
        if self.overwrites is not None and self._can_overwrite(inputs[self.overwrites], wrapper):
            wrapper.codegen_inplace_reuse(inputs[self.overwrites], self)
            inputs[self.overwrites] = self
        for each in results:
            wrapper.codegen_allocation(each)
        lists = (
            ", ".join(each.codegen_reference() for each in group) for group in (inputs, results)
        )
        name = self.operator.name().replace("::", "_")
        _write_at_top(wrapper, f"{name} = torch.ops.{self.operator}._op")
        self.codegen_comment(wrapper)
        wrapper.writeline("{}([{}], [{}], {!r})".format(name, *lists, self.text))
        for each in unread:
            wrapper.codegen_free(each)


def add_call(call: OutCall) -> list[Buffer]:
    return [ir.TensorBox.create(each) for each in _OutCall(call).get_outputs()]


def concatenate(
    layout: Any,  # noqa: ANN401
    axis: int,
    bounds: Sequence[Any],
    parts: Sequence[Buffer],
    in_place: Collection[int],
) -> Buffer:
    """The parts at the indices `in_place` are results that have the strides of their slices."""
    kernel = ir.ConcatKernel(name=None, layout=layout, inputs=[])
    whole, inputs = ir.StorageBox(kernel), []
    for index, part in enumerate(parts):
        start, end = expressions(bounds[index : index + 2])
        view = ir.SliceView.create(whole, axis, start, end, clamp=False)
        if index in in_place:
            inputs.append(part.data.data)
            inputs[-1].layout = ir.NonOwningLayout(view)
        else:
            inputs.append(kernel.realize_into(part, view))
    kernel.inputs = kernel.unwrap_storage(inputs)
    kernel.name = V.graph.register_buffer(kernel)
    V.graph.register_operation(kernel)
    return ir.TensorBox(whole)


class _Preamble(ir.ExternKernel):
    def __init__(self, line: str, device: torch.device) -> None:
        super().__init__(None, ir.NoneLayout(device=device), [])
        self.line = line
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:  # noqa: ANN401
        _write_at_top(wrapper, self.line)


def run_at_load(line: str, device: torch.device) -> None:
    """Puts a line of Python at the top of the compiled module, which the caches keep."""
    _Preamble(line, device)
