"""Exported ONNX files match torch in ONNX Runtime and in OpenCV."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, conv2d, max_pool2d

from reidzoo import Extractor, ReidError, export, list_models
from reidzoo.cli.main import main
from reidzoo.inference.graph import make_probe_images

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")
TORCH_FP32 = {"device": "cpu", "precision": "fp32", "compile": False}


def open_session(file):
    session = onnxruntime.InferenceSession(file)
    return session, json.loads(session.get_modelmeta().custom_metadata_map["reidzoo.export"])


def run_from_metadata(file, paths):
    """Embed `paths` with the preprocessing that the file's metadata describes."""
    session, metadata = open_session(file)
    resampling = Image.Resampling[metadata["interpolation"].upper()]
    pixels = np.stack([Image.open(path).resize(metadata["size"][::-1], resampling) for path in paths])
    pixels = (pixels[..., :: -1 if metadata["channels"] == "bgr" else 1] / 255 - metadata["mean"]) / metadata["std"]
    return session.run(["output0"], {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32)})[0]


def assert_no_load_time_shapes(graph):
    """OpenCV 4 evaluates these operators, and a Reshape without -1, for a batch of 1."""
    assert not {node.op_type for node in graph.graph.node} & {"Shape", "Size", "Squeeze", "Unsqueeze", "Expand"}
    constants = {tensor.name: tensor for tensor in graph.graph.initializer}
    for node in graph.graph.node:
        assert node.op_type != "Reshape" or -1 in onnx.numpy_helper.to_array(constants[node.input[1]])
        assert node.op_type != "MatMul" or node.input[1] not in constants  # which OpenCV 5.0 packs for one batch size


def assert_opencv_matches_onnxruntime(file):
    network, (session, metadata) = pytest.importorskip("cv2").dnn.readNetFromONNX(str(file)), open_session(file)
    for batch_size in (3, 1, 2, 5, 3):
        images = (make_probe_images(batch_size, metadata["size"]).permute(0, 3, 1, 2) / 255).contiguous().numpy()
        network.setInput(images)
        np.testing.assert_allclose(network.forward(), session.run(None, {"images": images})[0], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "name", sorted(set(list_models()) - {"gna_rnn", "galm", "osnet_x1_0", "osnet_x0_75", "osnet_x0_5"})
)
def test_exported_model_matches_torch_in_onnxruntime_and_opencv(name, made, crops):
    model, modality = made(name), "infrared" if name in ("agw", "deen", "gle") else "visible"
    expected = Extractor(model, **TORCH_FP32)(crops, modality=modality)
    assert run_from_metadata(export(model, modality=modality), crops) == pytest.approx(expected, abs=2e-4)
    graph = onnx.load("model.onnx")
    onnx.checker.check_model(graph)
    batch, embedding_dim = graph.graph.output[0].type.tensor_type.shape.dim
    assert (batch.dim_param, embedding_dim.dim_value) == ("batch", expected.shape[1])
    assert_no_load_time_shapes(graph)
    assert_opencv_matches_onnxruntime("model.onnx")


@pytest.mark.parametrize("settings", [["target=boxmot"], ["target=ultralytics", "channels=bgr"]])
def test_export_command_writes_each_targets_preprocessing(settings, run, crops):
    assert main(["export", "weights=run", *settings]) == 0
    assert run_from_metadata("model.onnx", crops) == pytest.approx(Extractor(run, **TORCH_FP32)(crops), abs=2e-4)
    session, metadata = open_session("model.onnx")
    assert metadata["mean"] == ([0.485, 0.456, 0.406] if "target=boxmot" in settings else [0, 0, 0])
    assert session.get_inputs()[0].shape == ["batch", 3, 64, 32]
    assert main(["export", "weights=run", *settings]) == 2


def test_model_options_override_the_checkpoint(run, made):
    session, _ = open_session(export(run, model={"image_size": [32, 32]}))
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    with pytest.raises(ReidError, match="holds bot, not vit"):
        export(run, "other.onnx", model="vit")
    with pytest.raises(ReidError, match="already built"):
        export(made(), "other.onnx", model="bot")


def test_text_export_matches_torch_with_its_stored_vocabulary(made):
    model, words = made("dual_path"), ["red", "shirt", "and", "blue"]
    session, metadata = open_session(export(model, modality="text"))
    tokens = np.array(
        [[metadata["vocabulary"][word] for word in words] + [metadata["padding"]] * (metadata["length"] - 4)]
    )
    assert session.run(None, {"tokens": tokens})[0] == pytest.approx(
        Extractor(model, **TORCH_FP32)(text=" ".join(words)), abs=1e-4
    )


def test_export_rejects_fixed_batch_size_and_pair_scorer(made):
    model = made()
    model.neck.register_forward_hook(lambda _, inputs, output: output.reshape(len(output), -1))
    with pytest.raises(ReidError, match="differs from torch at a batch of 1"):
        export(model)
    with pytest.raises(ReidError, match="reidzoo index"):
        export(made("gna_rnn"))
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    "transform",
    [
        lambda maps: avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False),
        lambda maps: max_pool2d(maps, 2, stride=1, dilation=2),
        lambda maps: conv2d(maps[..., :1], torch.ones(3, 1, 3, 3), padding=1, groups=3) + maps,
        lambda maps: maps @ torch.eye(32).repeat(3, 1, 1).cumsum(0),
        lambda maps: maps - maps.mean((1, 2, 3), keepdim=True),
        lambda maps: maps.int().float(),
        lambda maps: torch.where(maps > 0, maps, maps.sin()),
    ],
    ids=["average_pool", "max_pool", "depthwise", "matmul", "reduction", "cast", "unlisted"],
)
def test_graph_that_opencv4_could_miscompute_fails_to_load(transform, made, crops, caplog):
    model = made()
    model.backbone.conv1.register_forward_pre_hook(lambda _, inputs: transform(*inputs))
    with caplog.at_level("INFO", "reidzoo"):
        file = export(model)
    assert "OpenCV 4 cannot load it" in caplog.text
    assert run_from_metadata(file, crops) == pytest.approx(Extractor(model, **TORCH_FP32)(crops), abs=1e-3)
    cv2 = pytest.importorskip("cv2")
    if cv2.getVersionMajor() == 4:
        with pytest.raises(cv2.error, match="needs_opencv_5"):
            cv2.dnn.readNetFromONNX(str(file))
    else:
        assert_opencv_matches_onnxruntime(file)


def test_reduction_over_axis_of_size_one_matches_in_opencv(made):
    model = made()
    model.neck.register_forward_hook(lambda _, inputs, output: output[:, None].mean(1) + output)
    assert_opencv_matches_onnxruntime(export(model))


def test_export_rejects_branch_that_no_probe_image_takes(made):
    model = made()
    model.backbone.conv1.register_forward_pre_hook(lambda _, inputs: -inputs[0] if inputs[0].max() < -1 else None)
    with pytest.raises(ReidError, match="reads its input's values in Python, by __bool__"):
        export(model)
    assert not Path("model.onnx").exists()
