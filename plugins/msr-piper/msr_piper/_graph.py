"""Rewrites a voice's 1-D convolutions as 2-D ones of height one.

ONNX Runtime has direct, channel-blocked CPU kernels for 2-D convolutions only, and convolutions are most of a
voice's time. The arithmetic is the same.
"""

from pathlib import Path

import onnx
from onnx import helper

# Lifting these too keeps a run of convolutions in the blocked layout, with their sums fused.
_ELEMENTWISE = frozenset({"Add", "Div", "LeakyRelu", "Tanh"})
_HEIGHT = "msr/height_axis"
# From this version on, Squeeze and Unsqueeze take their axes as an input.
_OLDEST_OPSET = 13


def with_planar_convolutions(file: Path) -> bytes:
    """The model in `file`, rewritten and serialised."""
    model = onnx.load(file, load_external_data=False)
    if any(not opset.domain and opset.version >= _OLDEST_OPSET for opset in model.opset_import):
        _Lifter(model.graph).rewrite()
    serialised: bytes = model.SerializeToString()
    return serialised


class _Lifter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._shapes[node.output[0]] = list(node.attribute[0].t.dims)
        self._lifted: dict[str, str] = {}
        self._nodes: list[onnx.NodeProto] = []

    def rewrite(self) -> None:
        for node in self._graph.node:
            if self._is_worth_lifting(node):
                self._lift_convolution(node)
            elif node.op_type in _ELEMENTWISE and self._has_lifted_inputs(node):
                self._add_lifted(node, [self._lifted.get(name, name) for name in node.input])
            else:
                self._nodes.append(node)
        # A Squeeze that nothing reads would still run, and force its input out of the blocked layout.
        read = {name for node in self._nodes for name in node.input} | {
            out.name for out in self._graph.output
        }
        nodes = [node for node in self._nodes if _HEIGHT not in node.input or node.output[0] in read]
        del self._graph.node[:]
        self._graph.node.extend(nodes)
        self._graph.initializer.append(helper.make_tensor(_HEIGHT, onnx.TensorProto.INT64, [1], [2]))

    def _is_worth_lifting(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Conv", "ConvTranspose"):
            return False
        weight = self._shapes.get(node.input[1], [])
        return len(weight) == 3 and weight[2] > 1

    def _has_lifted_inputs(self, node: onnx.NodeProto) -> bool:
        first, *others = node.input
        return first in self._lifted and all(n in self._lifted or self._shapes.get(n) == [] for n in others)

    def _lift_convolution(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.name in ("dilations", "kernel_shape", "strides"):
                attribute.ints.insert(0, 1)
            elif attribute.name == "output_padding":
                attribute.ints.insert(0, 0)
            elif attribute.name == "pads":
                attribute.ints[:] = [0, attribute.ints[0], 0, attribute.ints[1]]
        signal, weight, *bias = node.input
        self._add_lifted(node, [self._lift(signal), self._lift(weight), *bias])

    def _lift(self, name: str) -> str:
        if name not in self._lifted:
            self._lifted[name] = f"{name}/planar"
            self._nodes.append(helper.make_node("Unsqueeze", [name, _HEIGHT], [self._lifted[name]]))
        return self._lifted[name]

    def _add_lifted(self, node: onnx.NodeProto, inputs: list[str]) -> None:
        name = node.output[0]
        self._lifted[name] = f"{name}/planar"
        node.input[:], node.output[:] = inputs, [self._lifted[name]]
        self._nodes += [node, helper.make_node("Squeeze", [self._lifted[name], _HEIGHT], [name])]
