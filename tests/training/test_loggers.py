"""What the loggers write. wandb runs offline and MLflow uses a local directory, both without telemetry."""

import os
import socket
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reidzoo import ReidError, train
from reidzoo.config.compose import compose
from reidzoo.training.callbacks.remote_loggers import select_shareable_settings

from .helpers import call_after_steps, crash, read_json, read_log, read_logged_values

PRIVATE = "private-marker"


@pytest.fixture(autouse=True)
def isolate_remote_loggers(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}_DIR": str(tmp_path / "wandb_home") for name in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def train_with_crash_and_resume(settings, monkeypatch):
    """Train in a directory and with a command line and console output that contain `PRIVATE`."""
    monkeypatch.setattr(sys, "argv", [f"{PRIVATE}.py", f"dataset.root={PRIVATE}"])
    actions = {1: lambda state: print(PRIVATE), 5: crash}
    with pytest.raises(KeyboardInterrupt):
        train(settings | {"output": PRIVATE}, callbacks=[call_after_steps(actions)])
    return train(resume=PRIVATE)


def test_tensorboard_is_the_default_and_matches_the_json_log(tiny_run, caplog):
    caplog.set_level("INFO")
    train(tiny_run())
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    losses = read_logged_values("run", "loss")
    assert [event.value for event in events] == pytest.approx(losses)
    assert f"main 1/2  loss {losses[0]:.3f}" in caplog.text and f"main 2/2  loss {losses[1]:.3f}" in caplog.text
    assert not list(Path().glob("run/wandb*")) and not list(Path().glob("run/mlflow*"))


def test_empty_logger_list_keeps_the_json_log(tiny_run):
    train(tiny_run(**{"train.loggers": [], "train.max_steps": 1}))
    assert len(read_log()) == 2 and not Path("run/tensorboard").exists()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_missing_library_raises_error_before_anything_is_written(name, tiny_run, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ReidError, match=rf"pip install '\.\[{name}\]'"):
        train(tiny_run(**{"train.loggers": [name]}))
    assert not Path("run").exists()


def test_shareable_settings_have_no_paths():
    model = {"name": "dual_path", "pretrained": f"{PRIVATE}.pth", "word_vectors": "vectors.txt"}
    dataset = {"name": "table", "root": f"{PRIVATE}.csv"}
    overrides = {"model": model | {"backbone": f"local-dir:{PRIVATE}"}, "dataset": dataset, "output": PRIVATE}
    settings = select_shareable_settings(compose(overrides | {"train": {"datasets": [dataset]}}))
    assert PRIVATE not in str(settings) and "vectors.txt" not in str(settings)
    assert (settings["model.name"], settings["dataset.name"], settings["seed"]) == ("dual_path", "table", 0)
    assert settings["model.image_size"] == [224, 224]


def read_wandb_records(path):
    """Parse an offline run's transaction log: a 7-byte header, then chunks with 7-byte headers in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, records = path.read_bytes(), 7, []
    assert len(data) < 32768  # so that no record is split
    while offset < len(data):
        end = offset + 7 + int.from_bytes(data[offset + 4 : offset + 6], "little")
        records.append(Record.FromString(data[offset + 7 : end]))
        offset = end
    return records


def test_wandb_gets_scalars_and_settings_only_and_resumes_the_same_run(tiny_run, monkeypatch, tmp_path):
    import wandb

    try:
        metrics = train_with_crash_and_resume(tiny_run(**{"train.loggers": ["wandb"]}), monkeypatch)
    finally:
        wandb.teardown()
    paths = sorted(Path(PRIVATE).glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in paths for record in read_wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(paths) == 2
    assert {(run.run_id, run.project) for run in runs} == {(read_json(f"{PRIVATE}/wandb.json")["id"], "reidzoo")}
    assert {item.key: item.value_json for item in runs[0].config.update}["model.name"] == '"gltt"'
    history = [
        {"/".join(item.nested_key) or item.key: float(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in history[:-1]] == [
        (entry["step"], entry["loss"]) for entry in read_log(PRIVATE)[:-1]
    ]
    assert history[-1]["cross_camera/mAP"] == metrics.mAP
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]

    record_types = {record.WhichOneof("record_type") for record in records}
    assert record_types.isdisjoint({"files", "artifact", "output", "output_raw", "stats", "environment"})
    text = "".join(map(str, records))
    for private_text in (PRIVATE, str(tmp_path), sys.executable, ".jpg", ".png", f'"{socket.gethostname()}"'):
        assert private_text not in text
    assert not list(Path(PRIVATE).glob("wandb/offline-run-*/files/*"))


@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")
def test_mlflow_gets_scalars_and_settings_only_and_resumes_the_same_run(tiny_run, monkeypatch, tmp_path):
    import mlflow

    metrics = train_with_crash_and_resume(tiny_run(**{"train.loggers": ["mlflow"]}), monkeypatch)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("reidzoo").experiment_id])
    assert (run.info.status, run.data.params["model.name"]) == ("FINISHED", "gltt")
    assert run.data.metrics["cross_camera/mAP"] == metrics.mAP
    assert [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "loss")] == [
        (entry["step"], entry["loss"]) for entry in read_log(PRIVATE)[:-1]
    ]
    assert list(run.data.tags) == ["mlflow.runName"] and not client.list_artifacts(run.info.run_id)
    text = str(run.data.to_dictionary())
    assert PRIVATE not in text and str(tmp_path) not in text and "/" not in "".join(run.data.params.values())

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other_store").as_uri())
    with pytest.raises(ReidError, match=r"mlflow logger could not start.*MLFLOW_TRACKING_URI"):
        train(resume=PRIVATE)
    assert read_json(f"{PRIVATE}/metrics.json")["mAP"] == metrics.mAP
    assert len(read_json(f"{PRIVATE}/run.json")["resumed"]) == 1
