"""Every GPU test and measurement. Each call works for under 8 minutes, and the next resumes from there.

The figures go into OUTPUT_DIRECTORY/figures.json. The peers are set up as peers.py says.
Without --market, speed is measured on synthetic images in its layout, and accuracy is left out.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from harness import Targets, build_command, dispatch_contestant, measure_call, wait_for_turn
from synthetic import generate_clustered_features
from workloads import write_market_layout

BENCHMARKS, TIMEOUT_SECONDS = Path(__file__).parent, 440
MAX_SHORTFALL = 0.5  # points of rank-1 or mAP under the paper's


class Recipe(NamedTuple):
    settings: list[str]
    backbone: str
    published: tuple[float, float]  # the paper's rank-1 and mAP
    max_seconds: float | None = None


VIT = "vit_base_patch16_224.orig_in21k_ft_in1k"
RECIPES = {
    "bot": Recipe(["model=bot"], "resnet50.tv_in1k", (94.5, 85.9), max_seconds=300),
    "bot_resnet18": Recipe(["model=bot"], "resnet18.tv_in1k", (91.7, 77.8)),
    "gltt": Recipe(["model=gltt"], VIT, (96.12, 90.85)),
    "gltt_one_token": Recipe(
        ["model=gltt", "model.tokens=1", "model.ltt=false", "losses.ctr=false"], VIT, (95.01, 88.64)
    ),
}


def time_evaluator(size: str, device: str) -> dict[str, Any]:
    """Features start on the device. The expected metrics are the CPU's for the same features."""
    import torch

    from reidzoo import evaluate

    queries, gallery, *labels = generate_clustered_features(size)
    features, targets, results = [torch.from_numpy(side).to(device) for side in (queries, gallery)], Targets(), {}
    max_seconds = {"none": 1, "k_reciprocal": 10}
    expected = {name: evaluate(queries, gallery, *labels, rerank=name, device="cpu") for name in max_seconds}
    wait_for_turn()
    for name, reference in expected.items():
        row = measure_call(lambda name=name: evaluate(*features, *labels, rerank=name), 3 if device == "cuda" else 1)
        difference = 100 * max(abs(row["result"].mAP - reference.mAP), abs(row["result"].rank1 - reference.rank1))
        results[name] = {"seconds": row["seconds"], "mAP": reference.mAP, "points_from_cpu": difference}
        targets.check(f"seconds with rerank={name}", row["seconds"], at_most=max_seconds[name])
        targets.check("points from the CPU", difference, at_most=0.01)
    return results | {"missed": targets.missed}


def train_recipe(name: str, run_directory: str, settings: list[str]) -> dict[str, Any]:
    """The `train` command. Its time is checked only if this process ran it from the start."""
    start_time = time.monotonic()
    from reidzoo.cli.main import main as run_command
    from reidzoo.training.checkpoints import CheckpointWriter

    save, save_seconds, targets = CheckpointWriter.save_checkpoint, [], Targets()

    def time_save(writer: CheckpointWriter, *arguments: Any) -> None:
        save(writer, *arguments)
        save_seconds.append(writer.save_seconds)

    CheckpointWriter.save_checkpoint = time_save
    is_resumed = Path(run_directory, "config.yaml").exists()
    if status := run_command(["train", *settings, f"{'resume' if is_resumed else 'output'}={run_directory}"]):
        sys.exit(status)
    seconds, recipe = time.monotonic() - start_time, RECIPES[name]
    metrics = json.loads(Path(run_directory, "metrics.json").read_text())
    for key, published in zip(("rank1", "mAP"), recipe.published, strict=True):
        targets.check(key, 100 * metrics[key], at_least=round(published - MAX_SHORTFALL, 2))
    targets.check("percent of the time in checkpoints", 100 * sum(save_seconds) / seconds, at_most=5)
    if recipe.max_seconds and not is_resumed:
        targets.check("seconds", seconds, at_most=recipe.max_seconds)
    figures = {key: metrics[key] for key in ("rank1", "mAP")}
    return figures | {"seconds": seconds, "checkpoint_seconds": save_seconds, "missed": targets.missed}


def draw_market(directory: Path) -> Path:
    from reidzoo import build_dataset

    if not (directory / "query").exists():
        crops = Path(build_dataset("demo", identities=20).train.source[0]).parent
        write_market_layout(
            str(crops), directory, {"bounding_box_train": 12936, "bounding_box_test": 120, "query": 60}, 18
        )
    return directory


def list_parts(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    """Each part's command, in the order that they run."""
    from training import ACCELERATION, VARIANTS

    rehearse, output_directory = arguments.rehearse, arguments.output_directory
    device, market = "cpu" if rehearse else "cuda", arguments.market or draw_market(output_directory / "market")

    def list_recipes(*names: str) -> dict[str, list[Any]]:
        commands = {}
        for name in names if arguments.market else ():
            settings, backbone, *_ = RECIPES[name]
            settings = [*settings, f"model.backbone={backbone}", "dataset=market1501", f"dataset.root={market}"]
            settings += [f"{key}={value}" for key, value in ACCELERATION.items()]
            if arguments.weights:
                settings.append(f"model.pretrained={arguments.weights / backbone}.safetensors")
            if rehearse:
                settings += ["model.image_size=[64,32]", "train.max_steps=2", "dataset.holdout=5"]
            run_directory = str(output_directory / name)
            commands[name] = build_command(train_recipe, name, run_directory, [*settings, f"device={device}"])
        return commands

    tests = [BENCHMARKS.parent / "tests/test_cuda.py"] if rehearse else [BENCHMARKS.parent / "tests", "-m", "cuda"]
    speed = [sys.executable, BENCHMARKS / "training.py", market, "--device", device]
    speed += ["--steps", 1, "--workers", 0, "--batch-size", 16] if rehearse else ["--steps", 120]
    extraction = [sys.executable, BENCHMARKS / "extraction.py", "--device", device]
    extraction += [market / "query", "--frames", 2, "--files", 32] if rehearse else [market / "bounding_box_train"]
    return {
        "tests": [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests],
        **list_recipes("bot", "bot_resnet18"),
        "training_speed": speed,
        "training_variants": [*speed, "--models", "bot", "--variants", *VARIANTS],
        "evaluator": build_command(time_evaluator, "market1501" if rehearse else "msmt17", device),
        "extraction": extraction,
        **list_recipes("gltt", "gltt_one_token"),
    }


def run_part(command: list[Any], timeout: float, rehearse: bool) -> tuple[int | None, str]:
    """The exit status and the output. On a timeout the status is None, and a training run has saved itself."""
    environment = os.environ | ({"REHEARSE_CUDA": "1"} if rehearse else {})
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **pipes)
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        return None, process.communicate()[0]
    return process.returncode, output


def main() -> int:
    dispatch_contestant(time_evaluator, train_recipe)
    import torch  # not above, so that `train_recipe` times it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--market", type=Path, help="the directory that holds bounding_box_train")
    parser.add_argument("--weights", type=Path, help="with no network: a directory of TIMM_NAME.safetensors files")
    parser.add_argument("--parts", nargs="+", help="run these, even if they are done")
    parser.add_argument("--seconds", type=float, default=TIMEOUT_SECONDS)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size; its figures mean nothing")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    card = "a rehearsal on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    file, commands = arguments.output_directory / "figures.json", list_parts(arguments)
    figures = json.loads(file.read_text()) if file.exists() else {}
    pending = arguments.parts or [name for name in commands if figures.get(name, {}).get("status") is None]
    while pending and (start_time := time.monotonic()) < deadline:
        name = pending[0]
        status, output = run_part(commands[name], deadline - start_time, arguments.rehearse)
        seconds = time.monotonic() - start_time + (figures.get(name, {}).get("seconds", 0) if name in RECIPES else 0)
        figures[name] = {"card": card, "torch": torch.__version__, "status": status, "seconds": round(seconds, 1)}
        print(name, figures[name], output[-2500:], sep="\n", flush=True)
        figures[name]["output"] = output[-20000:].splitlines()
        file.write_text(json.dumps(figures, indent=1))
        pending = pending[status is not None :]
    print(f"Still to do: {', '.join(pending)}. Run it again." if pending else f"All done; see {file}.")
    return sum(part["status"] != 0 for part in figures.values())


if __name__ == "__main__":
    sys.exit(main())
