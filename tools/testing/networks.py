"""Model files with tiny networks, for tests, limits and fuzzing."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from radioscape.spectrum.models import METADATA_KEY, ModelCard

CARD = ModelCard("tiny", ("wifi", "other"), {"wifi": ((2400e6, 2500e6),)})


def build_tiny_model(*nodes, card=CARD, **constants):
    """Return a one-convolution model that detects power above the noise. `nodes` must map `features` to `planes`."""
    weights = np.zeros((len(card.classes), 4, 1, 1), np.float32)
    weights[0, 0] = 2
    constants |= {"weights": weights, "bias": np.full(len(weights), -1, np.float32)}
    convolution = helper.make_node("Conv", ["planes" if nodes else "features", "weights", "bias"], ["logits"])
    convolution.attribute.append(helper.make_attribute("strides", [4, 2]))
    graph = helper.make_graph(
        [*nodes, convolution],
        "tiny",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, 4, "rows", "columns"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {METADATA_KEY: card.to_json()})
    return model.SerializeToString()


def build_memory_intensive_model(size_bytes):
    nodes = [
        helper.make_node("ConstantOfShape", ["count"], ["zeros"]),
        helper.make_node("ReduceSum", ["zeros"], ["zero"]),
        helper.make_node("Add", ["features", "zero"], ["planes"]),
    ]
    return build_tiny_model(*nodes, count=[size_bytes // 4])


def build_nonterminating_model():
    def build_value_infos(prefix):
        element_types = {"condition": TensorProto.BOOL, "planes": TensorProto.FLOAT}
        return [
            helper.make_tensor_value_info(f"{prefix}_{name}", element_type, None)
            for name, element_type in element_types.items()
        ]

    body_nodes = [helper.make_node("Identity", [f"old_{name}"], [f"new_{name}"]) for name in ("condition", "planes")]
    iteration = helper.make_tensor_value_info("iteration", TensorProto.INT64, [])
    inputs = [
        iteration,
        helper.make_tensor_value_info("old_condition", TensorProto.BOOL, []),
        build_value_infos("old")[1],
    ]
    body = helper.make_graph(body_nodes, "body", inputs, build_value_infos("new"))
    loop = helper.make_node("Loop", ["trip_count", "condition", "features"], ["planes"], body=body)
    return build_tiny_model(loop, trip_count=2**62, condition=True)
