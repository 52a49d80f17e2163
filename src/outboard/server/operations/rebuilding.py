"""Make a function of a graph from wire/graphs.py."""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.server.operations.decode_call import resolve_node, resolve_value
from outboard.wire import graphs

aten = torch.ops.aten
# Whether these can be views depends on strides. The graphs are functional, so a copy will do.
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_NEED_DENSE_ROWS = (aten.view.dtype, aten.view_as_complex.default)

Function = Callable[..., Any]
CompileFlex = Callable[[Function, graphs.CompileOptions, torch.device], Function]


def rebuild(
    graph: graphs.Graph, device: torch.device, compile_flex: CompileFlex | None
) -> Function:
    """With no `compile_flex`, the graph is itself one of flex attention's two functions."""
    if graph.inputs + len(graph.nodes) > graphs.MAX_GRAPH_NODES:
        raise ValueError(f"a graph may have at most {graphs.MAX_GRAPH_NODES:,} nodes")
    built = torch.fx.Graph()
    call = built.call_function
    values = [built.placeholder(f"input_{number}") for number in range(graph.inputs)]
    for node in graph.nodes:
        if isinstance(node, graphs.Pick):
            values.append(call(operator.getitem, (values[node.source.number], node.index)))
            continue
        if isinstance(node, graphs.Flex):
            if compile_flex is None:
                raise ValueError("flex attention cannot be inside flex attention")
            given: list[Any] = [
                each and resolve_value(each, values, device)
                for each in (node.arguments, node.gradients)
            ]
            attend = compile_flex(_attention(node, device), graph.options, device)
            values.append(call(_with_backward(attend, node.wanted), (*given,)))
            continue
        op, arguments, keywords = resolve_node(node, values, device)
        if compile_flex is None and op is aten.index.Tensor and None not in arguments[1]:
            # PyTorch gives this form a gradient that it can put in the kernel.
            op, arguments = operator.getitem, [arguments[0], tuple(arguments[1])]
        if op in _NEED_DENSE_ROWS:
            arguments[0] = call(aten.contiguous.default, (arguments[0],))
        values.append(
            call(aten.reshape.default if op in _RESHAPES else op, (*arguments,), keywords)
        )
    results = []
    for result in graph.results:
        value, order = values[result.source.number], result.order
        if order is not None and list(order) == sorted(order):
            value = call(aten.contiguous.default, (value,))
        elif order is not None:
            value = call(aten.contiguous.default, (call(aten.permute.default, (value, order)),))
            value = call(aten.permute.default, (value, [order.index(n) for n in sorted(order)]))
        results.append(value)
    built.output(results)
    return torch.fx.GraphModule(torch.nn.Module(), built).forward


def _attention(node: graphs.Flex, device: torch.device) -> Function:
    score, mask = rebuild(node.score, device, None), rebuild(node.mask, device, None)
    flex, mark_static, options = internals.flex_forward, internals.mark_static, node.options

    def attend(
        q: Any, k: Any, v: Any, blocks: Any, scale: Any, for_score: Any, for_mask: Any
    ) -> Any:
        def score_mod(x: Any, b: Any, h: Any, m: Any, n: Any) -> Any:
            return score(x, b, h, m, n, *for_score)[0]

        def mask_mod(b: Any, h: Any, m: Any, n: Any) -> Any:
            return mask(b, h, m, n, *for_mask)[0]

        for each in (q, k, v):
            mark_static(each, -3)
            mark_static(each, -1)
        return flex(q, k, v, score_mod, (*blocks, mask_mod), scale, options)

    # Dynamo keeps only a few compilations for each code object.
    return types.FunctionType(attend.__code__.replace(), globals(), closure=attend.__closure__)


def _with_backward(attend: Function, wanted: tuple[bool, ...]) -> Function:
    def run_flex(arguments: list[Any], gradients: list[Any] | None) -> Any:
        if gradients is None:
            return attend(*arguments)
        # Only autograd reaches the backward kernel, so the forward runs again.
        with torch.inference_mode(False), torch.enable_grad():
            q, k, v, *rest, for_score, for_mask = internals.tree_map_only(
                torch.Tensor, torch.clone, arguments
            )
            leaves = [
                q,
                k,
                v,
                *(each for each, is_wanted in zip(for_score, wanted, strict=True) if is_wanted),
            ]
            for leaf in leaves:
                leaf.requires_grad_()
            pairs = zip(attend(q, k, v, *rest, for_score, for_mask), gradients, strict=False)
            results, given = zip(*((r, g) for r, g in pairs if g is not None), strict=True)
            found = iter(torch.autograd.grad(results, leaves, given, materialize_grads=True))
        return *(next(found) for _ in range(3)), [next(found) if each else None for each in wanted]

    return run_flex
