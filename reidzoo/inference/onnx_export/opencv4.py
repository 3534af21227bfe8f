"""The ONNX operators that OpenCV 4's `dnn` computes correctly, by comparison of 4.10 and 4.14 with ONNX Runtime."""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, TensorProto, helper

RESHAPE_OPERATORS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
REDUCE_OPERATORS = {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"}
# Every input but the first is a parameter, which must not depend on the graph's input values.
PARAMETERIZED_OPERATORS = {"Clip", "Slice", "Split", "Pad", "Expand", "TopK", *RESHAPE_OPERATORS, *REDUCE_OPERATORS}
TENSOR_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sqrt", "Exp", "Log", "Neg", "Abs", "Reciprocal", "Erf"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Softplus", "Softmax"),
    *("Conv", "Gemm", "MatMul", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("Identity", "Cast", "Concat", "Transpose", "Gather", "GatherElements"),
}


def find_defect(node: NodeProto, input_shapes: Sequence[list[int]], output_shape: list[int]) -> str | None:
    """Describe the form of a listed operator that OpenCV 4 gets wrong. In a shape, -1 grows with the batch."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if len(output_shape) < 2 or output_shape.count(-1) != 1:
        return f"a {node.op_type} with an output of shape {output_shape}"
    match node.op_type, input_shapes:
        case "Conv", [source, [_, 1, *_, 3], *_] if 1 in source[2:]:
            return "a depthwise convolution of a feature map with one row or column"
        case "AveragePool", _ if any(attributes.get("pads", ())) and not attributes.get("count_include_pad"):
            return "an average pooling that excludes its padding"
        case "MaxPool", _ if max(attributes.get("dilations", [1])) > 1:
            return "a dilated max pooling"
        case "MatMul", [left, right] if len(right) != 2 and (len(right) == 1 or left[:-2] != right[:-2]):
            return "a matrix product that broadcasts"
        case "Cast", _ if attributes["to"] != TensorProto.FLOAT:
            return "a conversion to another type than float32"
        case "ReduceSum", [_, [axis_count]] if axis_count > 2:
            return "a reduction over more than two axes"
        case operator, _ if operator in REDUCE_OPERATORS and len(attributes.get("axes", ())) > 2:
            return "a reduction over more than two axes"
    return None


def prevent_loading(graph: GraphProto) -> None:
    """Start with `Size`, an operator that OpenCV 4 lacks. Reshaping the output to its own shape keeps it in use."""
    output = graph.output[0].name
    for node in graph.node:
        node.output[:] = ["guard/output" if name == output else name for name in node.output]
    graph.node.insert(0, helper.make_node("Size", [graph.input[0].name], ["guard/size"], name="needs_opencv_5"))
    graph.node.extend(
        [
            helper.make_node("Sub", ["guard/size", "guard/size"], ["guard/zero"]),
            helper.make_node("Shape", ["guard/output"], ["guard/shape"]),
            helper.make_node("Add", ["guard/shape", "guard/zero"], ["guard/same_shape"]),
            helper.make_node("Reshape", ["guard/output", "guard/same_shape"], [output]),
        ]
    )
