"""The readers are tested on synthetic files in each dataset's real directory layout."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from reidzoo import ReidError, build_dataset, evaluate, evaluate_model, save_pretrained, train
from reidzoo.cli.main import main
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import Modality
from reidzoo.datasets.protocols import sample_trial_rows
from reidzoo.datasets.summary import find_unmatched_queries
from reidzoo.loading import cache
from reidzoo.zoo.build import build_model


def write_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(str(path).encode())).integers(255, size=(8, 4, 3), dtype="uint8")).save(
        path
    )
    return path


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_sysu(directories, make=lambda path: write_text(path, "")):
    """`directories` lists the test set's (camera, identity, image_count)."""
    for camera, identity, count in [*directories, *((c, i, 2) for c in range(1, 7) for i in (601, 602, 603, 700))]:
        for number in range(1, count + 1):
            make(f"cam 9/SYSU_MM01/cam{camera}/{identity:04d}/{number:04d}.jpg")
    test = ",".join(str(identity) for identity in {identity for _, identity, _ in directories})
    for name, text in {"train": "\ufeff602,601\r\n", "val": "603", "test": test}.items():
        write_text(f"cam 9/SYSU_MM01/exp/{name}_id.txt", text)
    return "cam 9"


SMALL_SYSU = [(camera, identity, 12) for camera in range(1, 7) for identity in (6, 10, 17)]


@pytest.fixture
def full_sysu(shared):
    rows = list(csv.reader((shared / "golden/sysu_test_folders.csv").read_text().splitlines()))[1:]
    return write_sysu([tuple(map(int, row)) for row in rows if int(row[2])])


def list_gallery(dataset, protocol, trial):
    gallery = dataset.test.take(dataset.protocols[protocol].trials[trial].gallery)
    return [(c, i, int(Path(p).stem)) for c, i, p in zip(gallery.camera, gallery.identity, gallery.source, strict=True)]


def compute_checksums(dataset, trial):
    return [sum(position for *_, position in list_gallery(dataset, protocol, trial)) for protocol in (0, 1)]


def test_sample_trial_rows_matches_reference_values():
    assert [rows.tolist() for rows in sample_trial_rows([np.arange(n) for n in (20, 20, 10, 5)])[:2]] == [
        [12, 13, 0, 2],
        [4, 18, 1, 2],
    ]


def test_sysu_counts_and_galleries_match_reference_values(full_sysu):
    write_text("cam 9/SYSU_MM01/cam1/0006/Thumbs.db", "")
    write_text("cam 9/SYSU_MM01/cam1/0006/._0001.jpg", "")
    sysu = build_dataset("sysu", full_sysu)
    assert (sysu.info.identities, len(sysu.train)) == (3, 36)
    for protocol, gallery, valid in zip(sysu.protocols, (301, 112), (3803, 2208), strict=True):
        assert [(len(trial.query), len(trial.gallery)) for trial in protocol.trials] == [(3803, gallery)] * 10
        assert 3803 - len(find_unmatched_queries(sysu.test, protocol)) == valid
    assert list_gallery(sysu, 0, 0)[:5] == [(1, 6, 25), (2, 6, 25), (4, 6, 14), (5, 6, 2), (1, 10, 17)]
    assert list_gallery(sysu, 0, 1)[:5] == [(1, 6, 9), (2, 6, 19), (4, 6, 3), (5, 6, 9), (1, 10, 8)]
    assert (compute_checksums(sysu, 0), compute_checksums(sysu, 1)) == ([3649, 1647], [3566, 1568])


@pytest.mark.skipif(
    "SYSU_PERMUTATIONS" not in os.environ, reason="needs SYSU_PERMUTATIONS, the owners' rand_perm_cam.mat"
)
def test_sysu_official_galleries_match_reference_values(full_sysu):
    official = {"draw": "official", "permutations": os.environ["SYSU_PERMUTATIONS"]}
    single, multi = (build_dataset("sysu", full_sysu, shots=shots, **official) for shots in (1, 10))
    assert list_gallery(single, 0, 0)[:4] == [(1, 6, 5), (1, 10, 18), (1, 27, 5), (1, 28, 1)]
    assert compute_checksums(single, 0) == [3671, 1570]
    assert [len(protocol.trials[9].gallery) for protocol in multi.protocols] == [3010, 1120]


def test_sysu_official_galleries_are_permutation_prefixes():
    root, orders = write_sysu(SMALL_SYSU), np.array([np.roll(np.arange(1, 13), trial) for trial in range(10)])
    cameras, identities = np.empty((6, 1), object), np.empty((20, 1), object)
    identities.fill(orders)
    cameras.fill(identities)
    savemat("draw.mat", {"rand_perm_cam": cameras})
    official = {"draw": "official", "permutations": "draw.mat", "shots": 10}
    indoor = list_gallery(build_dataset("sysu", root, **official), 1, 2)
    assert indoor == [(camera, identity, n) for camera in (1, 2) for identity in (6, 10, 17) for n in orders[2, :10]]
    Path(root, "SYSU_MM01/cam2/0010/0003.jpg").unlink()
    with pytest.raises(ReidError, match="12 images in cam2/0010, not 11"):
        build_dataset("sysu", root, **official)
    with pytest.raises(ReidError, match=r"rand_perm_cam\.mat"):
        build_dataset("sysu", root, shots=10)


def test_unexpected_file_name_raises_error():
    root = write_sysu(SMALL_SYSU)
    write_text(f"{root}/SYSU_MM01/cam1/0006/copy of 0001.jpg", "")
    with pytest.raises(ReidError, match="copy of 0001"):
        build_dataset("sysu", root)


def test_sysu_encodes_each_image_once_and_matches_loop_over_trials(tiny_run, monkeypatch):
    settings = tiny_run(
        "gle", dataset={"name": "sysu", "root": write_sysu(SMALL_SYSU, write_image)}, **{"train.batch_size": 12}
    )
    train(settings)
    read, reads = cache.read_image, []
    monkeypatch.setattr(
        cache, "read_image", lambda path, preprocessing: reads.append(path) or read(path, preprocessing)
    )
    metrics = evaluate_model(weights="run", dataset=settings["dataset"], precision="fp32", device="cpu")
    sysu, model = build_dataset(**settings["dataset"]), build_model(weights="run")
    assert len(set(reads)) == len(reads) < len(sysu.test)

    def encode(rows, modality):
        mean, std = model.preprocessing.get_statistics(torch.device("cpu"))
        pixels = torch.tensor(np.stack([read(path, model.preprocessing) for path in sysu.test.source[rows]]))
        images = (pixels.permute(0, 3, 1, 2) / 255 - mean) / std
        features = sum(model(view, modality)["embedding"] for view in (images, images.flip(3)))
        return features, sysu.test.identity[rows], sysu.test.camera[rows]

    for result, protocol in zip([metrics, metrics.others["indoor"]], sysu.protocols, strict=True):
        queries = encode(protocol.trials[0].query, "infrared")
        pairs = (zip(queries, encode(trial.gallery, "visible"), strict=True) for trial in protocol.trials)
        trials = [evaluate(*(c for pair in columns for c in pair), metric="dot", protocol="sysu") for columns in pairs]
        assert result.mAP == pytest.approx(np.mean([trial.mAP for trial in trials]), abs=2e-3)


@pytest.fixture
def regdb():
    for modality in ("Visible", "Thermal"):
        people = [[write_image(f"RegDB/{modality}/{person}/{n}.bmp")[6:] for n in range(4)] for person in range(6)]
        for trial, split_name, members in [
            (1, "train", "012"),
            (1, "test", "345"),
            (2, "train", "135"),
            (2, "test", "024"),
        ]:
            lines = [f"{path} {label}" for label, person in enumerate(members) for path in people[int(person)]]
            write_text(
                f"RegDB/idx/{split_name}_{modality.lower()}_{trial}.txt", " \r\n".join(lines).replace("/", "\\").lower()
            )
    return {"name": "regdb", "root": "."}


def test_regdb_checkpoint_rejects_other_trial(regdb, tiny_run):
    metrics = train(tiny_run("deen", dataset=regdb | {"trial": 2}, **{"train.batch_size": 12}))
    assert [result.title for result in (metrics, *metrics.others.values())] == [
        "v2i: visible queries, infrared gallery",
        "i2v: infrared queries, visible gallery",
    ]
    assert evaluate_model(weights="run", dataset=regdb | {"trial": 2}).queries == 12
    for job in (evaluate_model, train):
        with pytest.raises(ReidError, match=r"Set dataset\.trial to the trial"):
            job(weights="run", dataset=regdb)
    without_hashes = save_pretrained("run", "published", include_training_hashes=False)
    with pytest.raises(ReidError, match=r"Use dataset\.trial=2"):
        evaluate_model(weights=without_hashes, dataset=regdb)


def test_imported_weights_need_an_explicit_regdb_trial(regdb, shared):
    settings = {"weights": shared / "data/osnet_x0_25_market1501.pth", "model.image_size": [32, 16], "pictures": False}
    with pytest.raises(ReidError, match="do not record which trial"):
        evaluate_model(settings, dataset=regdb)
    assert evaluate_model(settings, dataset=regdb | {"trial": 1}).queries == 12


def test_llcm_titles_state_query_and_gallery_modalities(capsys):
    for modality in ("vis", "nir"):
        write_text(
            f"LLCM/idx/train_{modality}.txt",
            write_image(f"LLCM/{modality}/0000/0000_c06_s1_f1_{modality}.jpg")[5:] + " 0",
        )
        for camera in set(range(1, 10)) - ({3} if modality == "nir" else set()):
            for identity, shot in np.ndindex(2, 3):
                write_image(
                    f"LLCM/test_{modality}/cam{camera}/{identity:04d}/{identity:04d}_c{camera:02d}_s{shot}_{modality}.jpg"
                )
    write_text("LLCM/idx/test_id.txt", "0,1\n")
    tiny = "model=agw model.backbone=test_resnet model.pretrained=false model.image_size=[32,16]"
    assert main(f"evaluate {tiny} dataset=llcm dataset.root=. dataset.v2i_literal=true output=out".split()) == 0
    assert 'v2i_deen (published as "VIS to IR"): infrared queries, visible gallery' in capsys.readouterr().out
    record = json.loads(Path("out/metrics.json").read_text())
    columns = [
        (r["query"], r["queries"], r["gallery_size"], r["cmc_unit"]) for r in (record, *record["other_protocols"])
    ]
    assert columns == [
        ("infrared", 48, 18, "identity"),
        ("infrared", 16, 54, "identity"),
        ("visible", 54, 16, "identity"),
    ]


def write_modality_table(rows, split=lambda identity, shot: ""):
    lines = [f"{write_image(f'{i}/{word}{n}.png')},{i},{word}{split(i, n)}" for i, word in rows for n in range(3)]
    write_text("table.csv", "\n".join(["path,identity,Modality" + ",split" * bool(split(0, 0)), *lines]))
    return {"name": "table", "root": "table.csv"}


def test_table_with_two_modalities_gets_cross_modal_protocols():
    rows = [(identity, word) for identity in range(8) for word in ("RGB", "Thermal")]
    assert [protocol.name for protocol in build_dataset(**write_modality_table(rows)).protocols] == ["i2v", "v2i"]
    table = build_dataset(
        **write_modality_table(rows, lambda i, n: ",train" if i < 4 else ",gallery" if n else ",query")
    )
    assert [protocol.name for protocol in table.protocols] == ["i2v", "v2i", "no_cameras"]
    trial = table.protocols[0].trials[0]
    assert all("Thermal0" in path for path in table.test.source[trial.query])
    assert all("RGB" in path for path in table.test.source[trial.gallery])
    with pytest.raises(ReidError, match=r"line 2: unknown modality 'infrard'\. Did you mean 'infrared'"):
        build_dataset(**write_modality_table([(1, "infrard")]))


def test_cross_modal_sampler_skips_identities_with_one_modality(caplog):
    rows = [(i, word) for i in range(6) for word in ("visible", "infrared") if (i, word) != (2, "infrared")]
    table = build_dataset(
        **write_modality_table(rows, lambda i, n: ",train" if i < 5 else ",gallery" if n else ",query")
    ).train
    plan = SAMPLERS.build({"name": "cross_modal", "instances": 2}, table, 12).epoch(np.random.default_rng(0))
    assert "1 of 5 training identities are seen in one modality only" in caplog.text
    assert len(plan) == 2
    for batch in plan:
        visible, infrared = table.identity[batch].reshape(2, 6)
        assert table.modality[batch].tolist() == [Modality.VISIBLE] * 6 + [Modality.INFRARED] * 6
        assert visible.tolist() == infrared.tolist() == visible[::2].repeat(2).tolist()
        assert len(set(visible) - {2}) == 3


def test_modality_mismatch_is_reported_before_training(tiny_run, caplog):
    with pytest.raises(ReidError, match=r"both visible and infrared images.*its images are visible\)"):
        train(tiny_run("gle", **{"dataset.task": "person"}))
    with pytest.raises(ReidError, match="'gfl' compares visible rows with infrared ones"):
        train(tiny_run("gle", sampler="identity"))
    assert not Path("run").exists()
    assert train(tiny_run("bot", **{"dataset.task": "infrared"})).title.startswith("i2v")
    assert "bot has no infrared stem" in caplog.text
