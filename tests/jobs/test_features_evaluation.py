"""`evaluate features=` gives the metrics of `evaluate weights=`, from any supported file."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pytest import approx
from scipy.io import savemat

from reidzoo import KernelReranking, ReidError, build_dataset, embed_images, evaluate, evaluate_model, report
from reidzoo.cli.main import main
from reidzoo.datasets.leakage import add_training_table
from reidzoo.zoo.checkpoint import extract_weights, save_weights

DEMO = {"name": "demo", "identities": 8, "shots": 2}
GOLDEN = Path(__file__).parents[1] / "evaluation/golden"


def get_image_root(dataset):
    return Path(dataset.test.source[0]).parents[1]


def embed(weights, output="features.npz", **inputs):
    embed_images(weights, output=output, precision="fp32", compile=False, **inputs)
    return output


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def assert_metrics_equal(actual, expected):
    assert list(actual.others) == list(expected.others)
    for first, second in zip((actual, *actual.others.values()), (expected, *expected.others.values()), strict=True):
        assert (first.mAP, first.rank1, first.queries) == approx((second.mAP, second.rank1, second.queries), abs=1e-3)


@pytest.fixture
def foreign_file():
    """Random features of the demo's images, shuffled, under the paths of a Windows machine."""
    dataset, random = build_dataset(**DEMO), np.random.default_rng(0)
    paths = random.permutation(dataset.list_image_paths()).tolist()
    features = random.standard_normal((len(paths), 16)) * random.uniform(1, 3, (len(paths), 1))
    stored_paths = ["\\".join(["D:", "copy", *Path(path).parts[-2:]]) for path in paths]
    np.savez("foreign.npz", features=features, paths=stored_paths)
    return dataset, dict(zip(paths, features, strict=True))


def test_embedded_features_give_model_metrics_and_appear_in_report(run, capsys):
    file = embed(run, images=get_image_root(build_dataset(**DEMO)))
    expected = evaluate_model(weights=run, dataset=DEMO, precision="fp32", rerank="k_reciprocal", output="runs/model")
    arguments = [f"features={file}", "dataset=demo", "dataset.identities=8", "dataset.shots=2", "rerank=k_reciprocal"]
    assert main(["evaluate", *arguments, "output=runs/features"]) == 0
    assert str(expected.plain).splitlines()[0] in capsys.readouterr().out
    actual = read_metrics("runs/features")
    assert actual["reranked"]["mAP"] == approx(expected.mAP, abs=1e-3)
    assert read_metrics("runs/model").keys() - actual.keys() <= {"origin"}
    report("runs", pictures=False)
    with Path("runs/results.csv").open() as text:
        scores = sorted(float(row["mAP"]) for row in csv.DictReader(text))
    assert scores == approx(sorted([expected.mAP, expected.plain.mAP] * 2), abs=1e-3)
    with pytest.raises(ReidError, match="normalized the features"):
        evaluate_model(features=file, dataset=DEMO, test={"metric": "euclidean"})


@pytest.mark.parametrize(("metric", "rerank"), [("euclidean", "none"), ("cosine", "aqe"), ("cosine", "ker")])
def test_foreign_features_give_metrics_of_evaluate(metric, rerank, foreign_file):
    dataset, features = foreign_file
    trial = dataset.protocols[0].trials[0]
    tables = dataset.test.take(trial.query), dataset.test.take(trial.gallery)
    train, *test = (np.array([features[path] for path in table.source]) for table in (dataset.train, *tables))
    train /= np.linalg.norm(train, axis=1, keepdims=True)
    centers = np.array([train[dataset.train.identity == identity].mean(0) for identity in range(8)])
    labels = [table.get_column(name) for name in ("identity", "camera") for table in tables]
    expected = evaluate(*test, *labels, metric, rerank=KernelReranking(centres=centers) if rerank == "ker" else rerank)
    actual = evaluate_model(features=Path("foreign.npz"), dataset=DEMO, rerank=rerank, test={"metric": metric})
    assert (actual.mAP, actual.rank1) == approx((expected.mAP, expected.rank1))


def test_mat_file_with_paths_equals_npz_file(foreign_file):
    arrays, expected = np.load("foreign.npz"), evaluate_model(features="foreign.npz", dataset=DEMO)
    for paths in (arrays["paths"], arrays["paths"].astype(object)):  # a character matrix, and a cell array
        savemat("foreign.mat", {"features": arrays["features"], "paths": paths})
        assert evaluate_model(features="foreign.mat", dataset=DEMO).mAP == expected.mAP


def test_two_stem_model_needs_file_per_modality(made):
    model, node = made("agw"), DEMO | {"task": "infrared"}
    save_weights(extract_weights(model), Path("model.safetensors"))
    root = get_image_root(build_dataset(**node))
    files = [embed(model, f"{modality}.npz", images=root, modality=modality) for modality in ("visible", "infrared")]
    test = {"metric": "cosine", "flip": False}
    expected = evaluate_model(weights="model.safetensors", dataset=node, test=test, precision="fp32")
    for features in (files, "[visible.npz,infrared.npz]"):  # from Python, and from the command line
        assert_metrics_equal(evaluate_model(features=features, dataset=node), expected)
    with pytest.raises(ReidError, match="modality=infrared too"):
        evaluate_model(features=files[0], dataset=node)


def test_captions_are_matched_by_text():
    node = DEMO | {"task": "text", "directions": "both"}
    test = build_dataset(**node).test
    features = np.eye(16)[test.identity]
    np.savez("features.npz", features=features[::-1], paths=test.source[::-1].astype(str))
    metrics = evaluate_model(features="features.npz", dataset=node)
    assert (metrics.mAP, metrics.others["image_to_text"].mAP) == (1, 1)
    np.savez("features.npz", features=np.delete(features, 1, 0), paths=np.delete(test.source, 1).astype(str))
    with pytest.raises(ReidError, match=r"no row for 1 of the \d+ captions"):
        evaluate_model(features="features.npz", dataset=node)


def test_trained_identities_and_changed_images_are_not_scored(made):
    for index, pixels in enumerate(np.random.default_rng(0).integers(255, size=(16, 16, 8, 3), dtype=np.uint8)):
        Path(f"crops/{index // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"crops/{index // 2}/{index}.png")
    node = {"name": "folder", "root": "crops", "test_share": 1}
    hashes = add_training_table((), build_dataset(**node).test.take([0, 2, 4]))
    save_weights(replace(extract_weights(made()), training_hashes=hashes), Path("model.safetensors"))
    file = embed("model.safetensors", images="crops")
    assert evaluate_model(features=file, dataset=node, output="scored").queries == 8 - 3
    assert "without 3 seen identities" in read_metrics("scored")["variant"]
    Image.new("RGB", (8, 16)).save("crops/7/15.png")
    with pytest.raises(ReidError, match=r"1 images differ .*15\.png"):
        evaluate_model(features=file, dataset=node)


def test_holdout_with_unknown_training_set_logs_warning(foreign_file, caplog):
    evaluate_model(features="foreign.npz", dataset=DEMO | {"holdout": 3})
    assert "valid only if the model was not trained on those identities" in caplog.text


@pytest.mark.parametrize("protocol", ["cross_camera", "sysu"])
def test_labeled_files_give_golden_values(protocol):
    arrays = dict(np.load(GOLDEN / f"{protocol}.npz"))
    expected = json.loads((GOLDEN / "expected.json").read_text())[protocol]["cosine"]
    # Copies of the queries with the junk identity would rank first if they were kept.
    junk = {"features": arrays["query_features"], "ids": np.full(len(arrays["query_ids"]), -1)}
    for name, values in (junk | {"cameras": arrays["query_cameras"]}).items():
        arrays[f"gallery_{name}"] = np.concatenate([arrays[f"gallery_{name}"], values])
    names = {"features": "f", "ids": "label", "cameras": "cam"}
    savemat(
        "result.mat",
        {f"{split}_{new}": arrays[f"{split}_{old}"] for split in ("query", "gallery") for old, new in names.items()},
    )
    for file in ("result.mat", GOLDEN / f"{protocol}.npz"):
        metrics = evaluate_model(features=file, protocol=protocol)
        assert {key: getattr(metrics, key) for key in expected} == approx(expected, abs=1e-4)
    report("runs", pictures=False)
    assert "result" in Path("runs/results.csv").read_text()


LABELED = {"qf": np.eye(2), "gf": np.eye(2) + 1, "q_pids": [1, 2], "g_pids": [1, 2]}
WITH_PATHS = {"features": np.eye(2), "paths": ["a.jpg", "b.jpg"]}


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        (WITH_PATHS, {}, "dataset= is required"),
        (WITH_PATHS, {"dataset": DEMO}, r"no row for 64 of the 64 images: .* like a\.jpg, and must end like query/"),
        (WITH_PATHS, {"dataset": DEMO, "protocol": "sysu"}, "Remove protocol="),
        (WITH_PATHS, {"weights": "run"}, "weights= has no effect"),
        (WITH_PATHS, {"test.flip": True}, r"test\.flip= has no effect"),
        (WITH_PATHS | {"paths": ["a.jpg"]}, {}, "one string in `paths` for each of its 2 rows"),
        (WITH_PATHS | {"paths": np.array(["a", "b"], object)}, {}, r"np\.array\(paths, str\)"),
        (WITH_PATHS | {"features": np.ones(2)}, {}, r"the shape \(2,\)"),
        (WITH_PATHS, {"features": "absent.mat"}, r"absent\.mat is not a file"),
        ({"embeddings": np.eye(2)}, {}, "has the arrays embeddings"),
        (LABELED, {"dataset": DEMO}, "Remove dataset="),
        (LABELED | {"qcam": [1, 1], "gcam": [1, 2]}, {}, "qcam, gcam in .* look like cameras"),
        (LABELED | {"g_pids": [1, 2, 3]}, {}, "g_pids in .* has 3 labels, but gf has 2 rows"),
        (LABELED, {"protocol": "clothes_changing"}, "needs the arrays query_clothes_ids"),
        (LABELED, {"rerank": "ker"}, "needs the training images' features"),
        (LABELED | {"qf": np.full((2, 2), np.nan)}, {}, "features contain NaN"),
    ],
)
def test_invalid_file_or_setting_raises_error(arrays, settings, message):
    np.savez("features.npz", **arrays)
    with pytest.raises(ReidError, match=message):
        evaluate_model({"features": "features.npz"} | settings)
