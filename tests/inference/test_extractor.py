"""`Extractor` gives evaluation's embeddings for every type of input."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

from reidzoo import BoxmotAdapter, Extractor, ReidError, build_dataset, build_model
from reidzoo.core.samples import Modality, SampleTable
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.inference.inputs import batch_promptly
from reidzoo.runtime.devices import Runtime

EMBEDDING_MODELS = ["bot", "osnet_x0_25", "vit", "transreid", "gltt", "agw", "deen", "gle", "resnet50_lml", "dual_path"]


def encode_as_evaluation(model, paths, modality=Modality.VISIBLE):
    runtime, table = (
        Runtime.choose("cpu", "fp32"),
        SampleTable.from_images([(path, 0, None) for path in paths], modality),
    )
    return normalize(encode_rows(model, build_loader(model, table, "mine", runtime), runtime)["embedding"]).numpy()


@pytest.fixture
def extractor(made):
    return Extractor(made(), device="cpu", precision="fp32", compile=False)


@pytest.mark.parametrize("name", EMBEDDING_MODELS)
def test_both_backends_match_evaluation(name, made, crops, device, caplog):
    model = made(name)
    modality = Modality.INFRARED if Modality.INFRARED in model.modalities else Modality.VISIBLE
    expected = encode_as_evaluation(model, crops, modality)
    for compile in (True, False):
        extractor = Extractor(model, device=device, precision="fp32", compile=compile)
        features = extractor(crops, modality=modality.name)
        assert features.dtype == np.float32
        assert features == pytest.approx(expected, abs=2e-4 if device == "cpu" else 2e-2)
        assert extractor(crops[3], modality=modality.name) == pytest.approx(features[3:4], abs=1e-2)
    assert "cannot be compiled" not in caplog.text


@pytest.mark.usefixtures("two_threads")
def test_default_precision_matches_float32_on_photographs(shared):
    paths, model = sorted(shared.glob("data/vehicles/**/*.jpg"))[:20], shared / "data/osnet_x0_25_market1501.pth"
    assert (Extractor(model)(paths) * encode_as_evaluation(build_model(weights=model), paths)).sum(1).min() > 0.998


def test_every_input_type_matches_its_file(extractor, crops):
    images = [Image.open(path) for path in crops]
    arrays, expected = [np.asarray(image) for image in images], extractor(crops)
    with_alpha = [np.dstack([array[..., ::-1], array[..., 0]]) for array in arrays]
    tensors = [torch.tensor(array) for array in arrays]
    for source in (images, arrays, tensors, map(Path, crops), np.array(crops)):
        assert np.array_equal(extractor(source), expected)
    for source in ([array[..., ::-1] for array in arrays], with_alpha):
        assert np.array_equal(extractor(source, channels="bgr"), expected)
    assert not np.allclose(extractor(arrays, channels="bgr"), expected, atol=0.01)
    assert extractor(np.stack([arrays[0]] * 3)) == pytest.approx(expected[[0, 0, 0]], abs=1e-5)
    assert extractor([]).shape == (0, extractor.embedding_dim)


def test_uint16_arrays_and_exif_rotated_images_match_their_files(extractor, crops):
    thermal = np.random.default_rng(0).integers(29000, 31000, (40, 20), np.uint16)
    Image.fromarray(thermal).save("thermal.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(crops[0]).save("rotated.jpg", exif=exif)
    assert np.array_equal(extractor([thermal, Image.open("rotated.jpg")]), extractor(["thermal.png", "rotated.jpg"]))
    assert np.array_equal(extractor(thermal, [[0, 0, 3, 3]]), extractor("thermal.png", [[0, 0, 3, 3]]))


def test_each_box_gives_one_finite_row(extractor, crops):
    frame = np.asarray(Image.open(crops[-1]))
    boxes = [[2.4, 3, 20, 40.6], [-9, -9, 10, 999], [5, 5, 5, 9], [500, 500, 600, 600], [9, 9, 2, 2], [np.nan, 0, 9, 9]]
    black = np.zeros((8, 8, 3), np.uint8)
    expected = extractor([frame[3:41, 2:20], frame[:, :10], *[black] * 4])
    for source in (frame, crops[-1], Image.open(crops[-1])):
        assert np.array_equal(extractor(source, boxes, allow_empty=True), expected)
    assert np.linalg.norm(expected, axis=1) == pytest.approx(1)
    assert extractor(frame, np.empty((0, 4))).shape == extractor(frame, []).shape == (0, extractor.embedding_dim)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((9, 9, 3))], "uint8"),
        ([np.zeros((3, 9, 9), np.uint8)], "channels"),
        ([[None]], "OpenCV"),
        (["absent.jpg"], "absent.jpg"),
        ([np.zeros((9, 9, 3), np.uint8), [[0, 0, 5, 5], [9, 0, 12, 5]]], r"boxes\[1\] holds no pixels"),
        ([np.zeros((9, 9, 3), np.uint8), [[-0.01, 0.2, 1.02, 0.9]]], "fractions of the frame"),
        ([[np.zeros((9, 9, 3), np.uint8)[5:2]]], "height or width of 0"),
        ([Image.new("RGB", (9, 9)).crop((3, 3, 3, 8))], "height or width of 0"),
        ([np.zeros((9, 9, 3), np.uint8), [[0, 0, 5, 5, 0.9]]], r"\[n, 4\]"),
    ],
)
def test_invalid_input_raises_error_with_cause(extractor, arguments, message):
    with pytest.raises(ReidError, match=message):
        extractor(*arguments)


@pytest.mark.usefixtures("two_threads")
def test_stream_bounds_prefetching_and_copies_a_reused_array(extractor, crops):
    arrays, reused, yielded = (
        [np.asarray(Image.open(path))[:50, :25] for path in crops],
        np.empty((50, 25, 3), np.uint8),
        [],
    )

    def generate_forever():
        for array in cycle(arrays):
            reused[:] = array
            yielded.append(1)
            yield reused

    first = next(extractor.stream(generate_forever(), is_live=False))
    assert len(yielded) <= 2 * len(first)
    assert first[:12] == pytest.approx(extractor(arrays), abs=1e-5)


@pytest.mark.parametrize(("burst_size", "gap_seconds"), [(1, 0.04), (5, 60)])
def test_stream_yields_every_row_before_a_slow_source_blocks(burst_size, gap_seconds, extractor, crops, monkeypatch):
    clock, rows, skipped_indices = SimpleNamespace(seconds=0), [], []
    monkeypatch.setattr("reidzoo.inference.inputs.monotonic", lambda: clock.seconds)

    def read_camera():
        for index, path in enumerate(crops * 2):
            if index % burst_size == 0:
                assert len(rows) == index
                clock.seconds += gap_seconds
            yield path
        yield "absent.jpg"

    for chunk in extractor.stream(read_camera(), unreadable=lambda index, _: skipped_indices.append(index)):
        rows.extend(chunk)
    assert np.array(rows) == pytest.approx(extractor(crops * 2), abs=1e-5)
    assert skipped_indices == [24]


@pytest.mark.parametrize(("gap_seconds", "expected_size"), [(0, 100), (0.015, 7)])
def test_batch_promptly_bounds_the_size_and_delay_of_a_batch(gap_seconds, expected_size, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr("reidzoo.inference.inputs.monotonic", lambda: clock.seconds)

    def generate_items():
        for index in range(300):
            clock.seconds += gap_seconds
            yield index

    batches = list(batch_promptly(generate_items(), 100))
    assert [item for batch in batches for item in batch] == list(range(300))
    assert max(map(len, batches)) == expected_size


@pytest.mark.usefixtures("two_threads")
def test_threads_can_share_an_extractor(made, crops):
    extractor = Extractor(made())
    with ThreadPoolExecutor(4) as threads:  # they race to compile it
        actual = np.concatenate(list(threads.map(extractor, crops * 5)))
    assert np.array_equal(actual, np.tile(extractor(crops), (5, 1)))


def test_text_matches_the_model_and_unsupported_text_is_rejected(made, extractor):
    model, sentences = made("dual_path"), ["A person in a red shirt.", "blue trousers"]
    text_extractor = Extractor(model, device="cpu", precision="fp32")
    assert text_extractor(text=sentences) == pytest.approx(
        normalize(model(sentences)["embedding"]).detach().numpy(), abs=1e-5
    )
    with pytest.raises(ReidError, match="knows none of the words"):
        text_extractor(text="ein roter Mantel")
    with pytest.raises(ReidError, match="cannot read text"):
        extractor(text="red")
    with pytest.raises(ReidError, match="Gallery"):
        Extractor(made("gna_rnn")).stream(text="red")


def test_untrained_weights_log_a_warning(tiny_model, run, caplog):
    caplog.clear()
    Extractor(run)
    assert not caplog.records
    Extractor(build_model("bot", **tiny_model("bot")))
    assert "no weights trained for re-identification" in caplog.text


def test_untraceable_model_runs_in_torch(made, crops, caplog):
    model = made()
    model.neck.register_forward_hook(lambda _, inputs, output: torch.from_numpy(output.numpy().copy()))
    assert Extractor(model, device="cpu", precision="fp32")(crops) == pytest.approx(
        encode_as_evaluation(model, crops), abs=1e-4
    )
    assert "cannot be compiled" in caplog.text


def test_importing_extractor_and_openvino_loads_neither_torch_nor_telemetry():
    code = "import sys, reidzoo.inference.extractor, reidzoo.inference.backends.compiled_network as module; "
    code += "module.import_openvino().convert_model; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "openvino" in loaded
    assert not [name for name in loaded if name.startswith(("openvino_telemetry", "torch"))]


def test_boxmot_adapter_embeds_upright_and_oriented_boxes(extractor, crops):
    frame, adapter = np.array(Image.open(crops[-1])), BoxmotAdapter(extractor)
    boxes, expected = np.array([[4, 10, 24, 50]]), extractor(frame[10:50, 4:24])
    assert np.array_equal(adapter.get_features(boxes, frame[..., ::-1]), expected)
    detections = SimpleNamespace(geometry=SimpleNamespace(values=torch.tensor(boxes)))
    (encoded,) = adapter.encode([SimpleNamespace(image=torch.tensor(frame).permute(2, 0, 1))], [detections])
    assert np.array_equal(encoded, expected)
    assert np.isfinite(adapter.get_features(np.array([[900, 900, 950, 990]]), frame)).sum() == extractor.embedding_dim
    same_oriented = np.array([[14, 30, 20, 40, 0], [14, 30, 40, 20, np.pi / 2]])
    assert adapter.get_features(same_oriented, frame[..., ::-1]) == pytest.approx(expected[[0, 0]], abs=0.02)


@pytest.mark.parametrize(("name", "task"), [("gltt", "person"), ("deen", "infrared"), ("bot", "infrared")])
@pytest.mark.usefixtures("two_threads")
def test_compiled_evaluation_matches_torch_with_cameras_modalities_and_flip(name, task, made, monkeypatch):
    model, runtime, table = (
        made(name),
        Runtime.choose("cpu", "fp32"),
        build_dataset("demo", identities=8, shots=2, task=task).test,
    )
    if model.uses_cameras:
        model.backbone.cameras.data *= 20
    loader, rows = build_loader(model, table, "demo", runtime), np.arange(3, 40)
    expected = encode_rows(model, loader, runtime, flip=True, rows=rows)["embedding"]
    monkeypatch.setattr("reidzoo.inference.backends.selection.MIN_IMAGES_TO_COMPILE", 1)
    monkeypatch.delattr("reidzoo.inference.backends.torch_backend.TorchBackend.encode_table")
    torch.testing.assert_close(
        encode_rows(model, loader, runtime, flip=True, rows=rows)["embedding"], expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["bot", "osnet_x0_25", "gltt", "deen"])
def test_graph_replay_matches_cpu_for_any_batch_size(name, made, crops):
    model = made(name)
    expected = Extractor(model, device="cpu", precision="fp32", compile=False)(crops)
    extractor = Extractor(model, device="cuda", precision="fp32", cuda_graph=True)
    for start, stop in [(0, 12), (3, 4), (2, 11), (5, 12)] * 4:
        assert extractor(crops[start:stop]) == pytest.approx(expected[start:stop], abs=5e-3)
    assert len(extractor._backend._graphs.captures) == 2
    assert pickle.loads(pickle.dumps(extractor))(crops) == pytest.approx(expected, abs=5e-3)


def test_a_generator_may_write_each_image_to_the_same_path(run, crops):
    def generate_paths(contents):
        for content in contents:
            Path("latest.png").write_bytes(content)
            yield "latest.png"

    extractor = Extractor(run, compile=False, precision="fp32")
    features = extractor(generate_paths(Path(path).read_bytes() for path in crops))
    np.testing.assert_allclose(features, extractor(crops), atol=1e-5)
    with pytest.raises(ReidError, match=r"cannot read latest\.png: it is not an image"):
        extractor(generate_paths([b"text"]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_in_memory_may_have_any_floating_point_dtype(dtype, made, crops):
    model = made().to(dtype)
    features = Extractor(model, compile=False, precision="fp32")(crops)
    assert next(model.parameters()).dtype == dtype
    np.testing.assert_allclose(features, encode_as_evaluation(model.float(), crops), atol=1e-4)


def test_uint16_pixels_may_have_either_byte_order(run):
    extractor, pixels = Extractor(run, compile=False), np.random.default_rng(0).integers(2000, 3000, (64, 32))
    np.testing.assert_array_equal(extractor(pixels.astype(">u2")), extractor(pixels.astype("<u2")))
