"""Rewrites a traced graph into what one would have written by hand, for any device.

A node's `meta["val"]` has its shape and dtype. `meta["constant"]` has its value, where that is
known without the inputs.
"""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from kvcached.keras_models.convert.weights import Weights, is_vector

aten = torch.ops.aten

_CASTS = {aten.to, aten._to_copy}
_KEEP_ORDER = _CASTS | {
    aten.alias,
    aten.broadcast_to,
    aten.detach,
    aten.detach_,
    aten.lift_fresh,
    aten.lift_fresh_copy,
    aten.reshape,
    aten.slice,
    aten.squeeze,
    aten.view,
}
_REORDER = {aten.moveaxis, aten.numpy_T, aten.permute, aten.t, aten.transpose}
_PRODUCTS = {aten.einsum, aten.matmul}


def simplify(module: fx.GraphModule, weights: Weights) -> fx.Graph:
    """Rewrite the graph of `module` in place, moving its tensors into `weights`."""
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module).detach()
        node.meta.update(val=value, constant=value)
    _name_squeezed_axes(graph)
    _drop_identities(graph)
    _refuse_mutation(graph)
    _prune(graph)
    _undo_cpu_products(graph)
    _fold_constants(graph)
    _merge_duplicates(graph)
    _fuse_dense_layers(graph, weights)
    _store_constants(graph, weights)
    _follow_input_device(graph)
    _merge_duplicates(graph)
    return graph


def _operator(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _calls(graph: fx.Graph, operators: set[Any]) -> list[fx.Node]:
    return [node for node in graph.nodes if _operator(node) in operators]


def _replace(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _drop_identities(graph: fx.Graph) -> None:
    """Keras converts every argument of every operation, nearly always to what it is already."""
    for node in _calls(graph, _KEEP_ORDER | _REORDER):
        before, after = node.args[0].meta["val"], node.meta["val"]
        # As strings, because comparing symbolic sizes would constrain them.
        same = before.dtype == after.dtype and str(before.shape) == str(after.shape)
        if same and (_operator(node) in _KEEP_ORDER or str(before.stride()) == str(after.stride())):
            _replace(node, node.args[0])
        elif _operator(node) in _CASTS:
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], after.dtype), {}


def _name_squeezed_axes(graph: fx.Graph) -> None:
    """Keras squeezes whatever has size 1, which must not be the token axis of a single token."""
    for node in _calls(graph, {aten.squeeze}):
        shape = node.args[0].meta["val"].shape
        asked = node.args[1] if len(node.args) > 1 else range(len(shape))
        asked = [asked] if isinstance(asked, int) else asked
        axes = [axis for axis in asked if isinstance(shape[axis], int) and shape[axis] == 1]
        node.target, node.args = aten.squeeze.dims, (node.args[0], axes)


def _refuse_mutation(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            raise ValueError(f"it changes a tensor in place, with {node.target}.")


def _operands(product: fx.Node) -> list[fx.Node]:
    return list(product.args[1] if _operator(product) is aten.einsum else product.args)


def _undo_cpu_products(graph: fx.Graph) -> None:
    """Keras picks the dtype of a product by device, and the trace was taken on the CPU."""
    for node in _calls(graph, _PRODUCTS):
        casts = _operands(node)
        if any(_operator(cast) not in _CASTS for cast in casts):
            continue
        sources = {cast.args[0].meta["val"].dtype for cast in casts}
        if sources == {torch.int8}:
            # GPUs multiply no int32 matrices. There Keras itself uses float32.
            for cast in casts:
                with graph.inserting_before(node):
                    widened = graph.call_function(aten.to.dtype, (cast.args[0], torch.float32))
                widened.meta["val"] = cast.meta["val"].float()
                node.replace_input_with(cast, widened)
        elif sources == {torch.float16} and all(
            user.target is aten.to.dtype and user.args[1] == torch.float16 for user in node.users
        ):
            for cast in casts:
                node.replace_input_with(cast, cast.args[0])
    _prune(graph)


def _fold_constants(graph: fx.Graph) -> None:
    """Compute constant vectors now. Constant matrices stay as they are, quantized for instance."""
    for node in graph.nodes:
        result = node.meta.get("val")
        if node.op != "call_function" or not isinstance(result, Tensor):
            continue
        if all("constant" in source.meta for source in node.all_input_nodes):
            if is_vector(result) or _operator(node) in _REORDER:
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["constant"])
                node.meta["constant"] = node.target(*args, **kwargs)
        elif node.target is aten.pow.Tensor_Tensor:
            # Kernels have a fast path for squares, but only if the exponent is a number.
            base, exponent = node.args[0], node.args[1].meta.get("constant")
            if exponent is not None and exponent.ndim == 0 and base.meta["val"].is_floating_point():
                node.target, node.args = aten.pow.Tensor_Scalar, (base, exponent.item())


def _merge_duplicates(graph: fx.Graph) -> None:
    seen: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op in ("call_function", "get_attr"):
            first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                _replace(node, first)
    _prune(graph)


@dataclass(frozen=True)
class _Dense:
    """A product of the last `depth` axes of `source` with a constant."""

    node: fx.Node
    source: fx.Node
    depth: int
    kernel: Tensor  # Output axes first, then the contracted ones.

    @property
    def outputs(self) -> list[int]:
        return list(self.kernel.shape[: -self.depth])


def _as_dense(node: fx.Node) -> _Dense | None:
    operands = _operands(node)
    if len(operands) != 2 or (kernel := operands[1].meta.get("constant")) is None:
        return None
    equation = node.args[0] if _operator(node) is aten.einsum else "...i,io->...o"
    left, right, result = equation.replace("->", ",").split(",")
    kept = "".join(axis for axis in left if axis not in right)
    contracted, added = left.removeprefix(kept), result.removeprefix(kept)
    is_dense = left == kept + contracted and result == kept + added and contracted and added
    if not is_dense or sorted(added + contracted) != sorted(right) or kernel.ndim != len(right):
        return None
    order = [right.index(axis) for axis in added + contracted]
    return _Dense(node, operands[0], len(contracted), kernel.permute(order))


def _fuse_dense_layers(graph: fx.Graph, weights: Weights) -> None:
    """One `linear` for all layers that share an input, such as query, key and value."""
    groups: dict[object, list[_Dense]] = defaultdict(list)
    for node in _calls(graph, _PRODUCTS):
        if dense := _as_dense(node):
            groups[dense.source, dense.depth].append(dense)
    for layers in groups.values():
        first = layers[0]
        widths = [math.prod(layer.outputs) for layer in layers]
        shape = (sum(widths), first.kernel.numel() // widths[0])
        name = weights.add([layer.kernel for layer in layers], shape)
        with graph.inserting_before(first.node):
            x = _operands(first.node)[0]  # `source` may have been replaced by now.
            if first.depth > 1:
                x = graph.call_function(aten.flatten.using_ints, (x, -first.depth))
            x = graph.call_function(aten.linear.default, (x, _weight_node(graph, name)))
            parts = [x]
            if len(layers) > 1:
                x = graph.call_function(aten.split_with_sizes.default, (x, widths, -1))
                parts = [graph.call_function(operator.getitem, (x, i)) for i in range(len(layers))]
            for index, layer in enumerate(layers):
                if len(layer.outputs) > 1:
                    arguments = (parts[index], -1, layer.outputs)
                    parts[index] = graph.call_function(aten.unflatten.int, arguments)
        for layer, part in zip(layers, parts, strict=True):
            _replace(layer.node, part)
    _prune(graph)


def _weight_node(graph: fx.Graph, name: str) -> fx.Node:
    return graph.create_node("get_attr", f"weights.{name}", name=name)


def _store_constants(graph: fx.Graph, weights: Weights) -> None:
    # Last to first, so that a constant which only served to compute another is never stored.
    for node in reversed(list(graph.nodes)):
        value = node.meta.get("constant")
        if value is None:
            continue
        if not node.users:
            graph.erase_node(node)
        # A transposed matrix remains a view, or a tied embedding would be stored twice.
        elif node.op == "get_attr" or is_vector(value):
            with graph.inserting_before(node):
                stored = _weight_node(graph, weights.add([value], value.shape))
            _replace(node, stored)


def _follow_input_device(graph: fx.Graph) -> None:
    first_input = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if "device" in node.kwargs:
            with graph.inserting_before(node):
                node.update_kwarg("device", graph.call_function(getattr, (first_input, "device")))
