"""States symbolic sizes in terms of the graph's inputs.

A tracer reads a size from whichever tensor has it. Such a reader would keep alive a tensor that
fusion has no other need for.
"""

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from kiln.torch._compile.inductor import trace_size
from kiln.torch._compile.nodes import fake, operation, propagate, replace


def _propagate_new(node: Node) -> None:
    if "val" not in node.meta:
        for source in node.all_input_nodes:
            _propagate_new(source)
        propagate(node)


def detach_sizes(graph: Graph) -> None:
    tracer = GraphAppendingTracer(graph)
    symbols = {
        fake(node).node.expr: Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("val"), torch.SymInt)
    }
    for node in list(graph.nodes):
        if operation(node) not in ("sym_size", "sym_numel") or node.args[0].op == "placeholder":
            continue
        with graph.inserting_before(node):
            size = isinstance(fake(node), torch.SymInt) and trace_size(fake(node), symbols)
        if size:
            _propagate_new(size)
            replace(node, size)
