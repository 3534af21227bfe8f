"""Rewrite a traced ONNX graph so that OpenCV 4 computes it correctly at every batch size, or cannot load it.

OpenCV 4 evaluates `Shape`, `Squeeze` and `Unsqueeze` once, at load time, for a batch of 1, and applies the resulting
shapes to every batch, often without an error. The rewritten graph has none of them: each shape is a constant, with -1
on the axis that grows with the batch.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from types import ModuleType
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from reidzoo.inference.onnx_export import opencv4

PROBE_BATCH_SIZES = (2, 4)


class _NotPortableError(Exception):
    """The message names what OpenCV 4 might compute wrongly."""


def make_portable(model: ModelProto, onnxruntime: ModuleType, inputs: np.ndarray) -> str | None:
    """Rewrite `model` in place. Return the part of it that keeps it from loading in OpenCV 4, or None.

    `onnxruntime` is the imported module, and `inputs` has at least `max(PROBE_BATCH_SIZES)` rows.
    """
    try:
        _Rewriter(model, onnxruntime, inputs).rewrite()
    except _NotPortableError as error:
        opencv4.prevent_loading(model.graph)
        return str(error)
    return None


class _Rewriter:
    """A tensor is `variable` if it depends on the input's values, and static if on at most its shape."""

    def __init__(self, model: ModelProto, onnxruntime: ModuleType, inputs: np.ndarray) -> None:
        self.graph = graph = model.graph
        self.input_name = graph.input[0].name
        self.variable, self.source_nodes = {self.input_name}, list[NodeProto]()
        for node in graph.node:
            if node.op_type in ("If", "Loop"):  # their subgraphs have implicit inputs
                raise _NotPortableError(f"the operator {node.op_type}")
            if node.op_type != "Shape" and not self.variable.isdisjoint(node.input):
                self._check_operator(node)
                self.variable.update(filter(None, node.output))
                self.source_nodes.append(node)
        weight_shapes = {tensor.name: (np.array(tensor.dims),) * 2 for tensor in graph.initializer}
        static = {name for node in self.source_nodes for name in node.input if name} - self.variable - {*weight_shapes}
        typed = {node.input[0] for node in self.source_nodes if node.op_type in ("Expand", "Cast")}  # for their dtypes
        self.values, self.shapes = _probe_tensors(model, onnxruntime, inputs, static | typed, static | self.variable)
        self.shapes |= weight_shapes
        self.nodes, self.constants = list[NodeProto](), list[TensorProto]()
        self.names = (f"portable/{index}" for index in count())

    def _check_operator(self, node: NodeProto) -> None:
        """Also ensures that no shape depends on the input's values, so that two probes determine them all."""
        has_static_parameters = node.op_type in opencv4.PARAMETERIZED_OPERATORS and self.variable.isdisjoint(
            node.input[1:]
        )
        if not (has_static_parameters or node.op_type in opencv4.TENSOR_OPERATORS):
            raise _NotPortableError(f"the operator {node.op_type}")

    def rewrite(self) -> None:
        for node in self.source_nodes:
            self._rewrite_node(node)
        used = {name for node in self.nodes for name in node.input}
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in used:
                del self.graph.initializer[index]
        self.graph.initializer.extend(self.constants)
        del self.graph.node[:], self.graph.value_info[:]
        self.graph.node.extend(self.nodes)

    def _rewrite_node(self, node: NodeProto) -> None:
        source, output = node.input[0], node.output[0]
        shape = self._get_shape(output)
        if node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == self._get_type(source):
            node = helper.make_node("Identity", [source], [output])
        if defect := opencv4.find_defect(node, [self._get_shape(name) for name in node.input if name], shape):
            raise _NotPortableError(defect)
        # OpenCV 4 forgets the axes of a reduction if they all have size 1.
        if node.op_type in opencv4.RESHAPE_OPERATORS or (
            node.op_type in opencv4.REDUCE_OPERATORS and self.shapes[source][0].prod() == self.shapes[output][0].prod()
        ):
            source = self._add_node("Abs", [source]) if node.op_type == "ReduceL2" else source
            self._add_node("Reshape", [source, np.array(shape)], output)
        elif node.op_type == "Expand":  # OpenCV 4's gives wrong values
            source_shape = np.array(([1] * len(shape) + self._get_shape(source))[-len(shape) :])
            if source_shape[shape.index(-1)] != -1:
                raise _NotPortableError("a broadcast along the batch")
            self._add_node("Mul", [source, np.ones(shape // source_shape, self.values[source][0].dtype)], output)
        elif node.op_type == "MatMul" and node.input[1] not in self.variable:
            self._rewrite_constant_product(node, shape)
        else:
            copy = helper.make_node(node.op_type, [*map(self._resolve_input, node.input)], node.output)
            copy.attribute.extend(node.attribute)
            self.nodes.append(copy)

    def _rewrite_constant_product(self, node: NodeProto, shape: list[int]) -> None:
        """OpenCV 5.0's classic engine packs a MatMul's constant operand for the first batch size only."""
        left, right = map(self._resolve_input, node.input)
        right_shape = self._get_shape(node.input[1])
        if len(right_shape) == 2:
            rows = self._add_node("Reshape", [left, np.array([-1, right_shape[0]])])
            self._add_node("Reshape", [self._add_node("Gemm", [rows, right]), np.array(shape)], node.output[0])
        else:  # it takes a constant on the left: (B^T A^T)^T
            perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            operands = [self._add_node("Transpose", [name], perm=perm) for name in (right, left)]
            self._add_node("Transpose", [self._add_node("MatMul", operands)], node.output[0], perm=perm)

    def _get_type(self, name: str) -> int:
        return helper.np_dtype_to_tensor_dtype(self.values[name][0].dtype)

    def _get_shape(self, name: str) -> list[int]:
        """With -1 where it depends on the batch size."""
        return [int(small) if small == large else -1 for small, large in zip(*self.shapes[name], strict=True)]

    def _resolve_input(self, name: str) -> str:
        if name in self.variable or name not in self.values:
            return name
        small, large = self.values[name]
        if np.array_equal(small, large):
            return self._add_constant(small)
        probes = zip((small, large), PROBE_BATCH_SIZES, strict=True)
        if small.ndim < 2 or not all(np.array_equal(value, small[:1].repeat(size, 0)) for value, size in probes):
            raise _NotPortableError("a computation with the batch size")
        # One row repeated for each input, such as a class token: broadcast it against zeros made from the input.
        rows = self._add_node("Reshape", [self.input_name, np.array([0, -1])])
        column = self._add_node("Slice", [rows, *np.array([[0], [1], [1]])])
        column = self._add_node("Reshape", [column, np.array([-1] + [1] * (small.ndim - 1))])
        zeros = self._add_node("Cast", [self._add_node("Sub", [column, column])], to=self._get_type(name))
        return self._add_node("Add", [zeros, small[:1]])

    def _add_constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, name := next(self.names)))
        return name

    def _add_node(self, operator: str, inputs: Sequence[str | np.ndarray], output: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := output or next(self.names)], **attributes))
        return output


Probes = dict[str, tuple[np.ndarray, ...]]  # by tensor name, an array for each of PROBE_BATCH_SIZES


def _probe_tensors(
    model: ModelProto,
    onnxruntime: ModuleType,
    inputs: np.ndarray,
    value_names: Iterable[str],
    shape_names: Iterable[str],
) -> tuple[Probes, Probes]:
    """Run `model`, and return the values of the tensors `value_names` and the shapes of the tensors `shape_names`."""
    shape_outputs = {name: f"{name}/probed_shape" for name in shape_names}
    names = [*value_names, *shape_outputs.values()]
    additions = GraphProto(
        node=[helper.make_node("Shape", [name], [output]) for name, output in shape_outputs.items()],
        output=[ValueInfoProto(name=name) for name in names],
    )
    # Protobuf merges concatenated messages, which saves a copy of the weights.
    serialized = model.SerializeToString() + ModelProto(graph=additions).SerializeToString()
    options = onnxruntime.SessionOptions()  # for two runs, optimizing takes longer than it saves
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    try:
        session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        runs = [session.run(names, {model.graph.input[0].name: inputs[:size]}) for size in PROBE_BATCH_SIZES]
    except Exception:  # ONNX Runtime's errors share no base class
        raise _NotPortableError("an operation that fails in ONNX Runtime") from None
    values = dict(zip(names, zip(*runs, strict=True), strict=True))
    return values, {name: values.pop(output) for name, output in shape_outputs.items()}
