"""Does each paper recipe learn? Its real backbone, image size and optimizer, for a few hundred steps.

Each stage runs for --steps steps, with any warm-up scaled to the first fifth. Scores are on held-out training
identities. Infrared and text models need the tables that simulated_infrared.py and captioned_market.py write.
Call it again to resume.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from harness import Targets, dispatch_contestant, run_isolated

HOLDOUT_IDENTITIES, WARMUP_FRACTION = 50, 0.2
MIN_SPREAD = 1e-3  # one minus the mean cosine. Behind a BNNeck, runs learn well at 5e-3
MIN_GRADIENT_FRACTION = 0.01  # of the largest term's gradient norm


def measure_gradient_norms(forward_pass: Any, batch: Any) -> dict[str, float]:
    """Each weighted term's gradient norm over the model's trainable parameters."""
    import torch

    parameters = [parameter for parameter in forward_pass.model.parameters() if parameter.requires_grad]
    norms = {}
    for name, term in zip(forward_pass.objective.names, forward_pass(batch)[0], strict=True):
        gradients = torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
        norms[name] = float(torch.nn.utils.get_total_norm(gradients))
    return norms


def train_briefly(settings: dict[str, Any], step_count: int, output_directory: str) -> dict[str, Any]:
    from reidzoo import build_dataset, evaluate_model, train
    from reidzoo.cli.main import tune_process
    from reidzoo.config.overrides import nest_keys
    from reidzoo.training.collapse import compute_spread
    from reidzoo.training.trainer import Trainer
    from reidzoo.zoo.build import configure

    tune_process()
    directory, config = Path(output_directory), configure(nest_keys(settings))[0]
    if not (directory / "before/metrics.json").exists():
        evaluate_model(settings, output=directory / "before")
    epoch_length = len(build_dataset(**config.dataset).train) / config.train.batch_size
    settings |= {"train.max_steps": step_count, "train.cuda_graph": False, "train.compile": False}
    for name, stage in config.stages.items():
        warmup = WARMUP_FRACTION * step_count / epoch_length if stage.schedule.warmup else 0
        settings[f"stages.{name}.schedule"] = {"every": "step", "warmup": warmup}
    train_batch = Trainer.train_batch

    def measure_last_step(trainer: Trainer, decoded_batch: Any, progress: float) -> Any:
        result, step = train_batch(trainer, decoded_batch, progress), trainer.training_step
        if trainer.position.stage_step == step_count - 1:
            batch = step.loader.assemble_batch(step.loader.upload_batch(decoded_batch), step.augmentations)
            probe = {"gradients": measure_gradient_norms(step.forward_pass, batch)}
            probe["spread"] = compute_spread(result.features)
            (directory / f"{trainer.stage.name}.json").write_text(json.dumps(probe))
        return result

    Trainer.train_batch = measure_last_step
    run_directory = directory / "run"
    train(settings, **{"resume" if (run_directory / "config.yaml").exists() else "output": run_directory})
    return {}


def check_results(directory: Path, targets: Targets) -> None:
    before, after = (json.loads((directory / name / "metrics.json").read_text()) for name in ("before", "run"))
    print(f"{directory.name}: held-out mAP {100 * before['mAP']:.1f} to {100 * after['mAP']:.1f}", *after["departures"])
    targets.check("mAP gained", 100 * (after["mAP"] - before["mAP"]), at_least=1)
    entries = [json.loads(line) for line in (directory / "run/log.jsonl").read_text().splitlines()]
    for stage in dict.fromkeys(entry["stage"] for entry in entries):
        first, *_, last = (entry for entry in entries if entry["stage"] == stage and "loss" in entry)
        probe = json.loads((directory / f"{stage}.json").read_text())
        print(f" stage {stage}: loss {first['loss']:.3f} to {last['loss']:.3f}, spread {probe['spread']:.4f}")
        targets.check("last loss over first", last["loss"] / first["loss"], at_most=0.99)
        targets.check("spread, in thousandths", 1e3 * probe["spread"], at_least=1e3 * MIN_SPREAD)
        for name, norm in probe["gradients"].items():
            values = f"{first[f'losses/{name}']:.3f} to {last[f'losses/{name}']:.3f}"
            percent = 100 * norm / max(probe["gradients"].values())
            targets.check(f"{name} ({values}), percent of the largest gradient", percent, 100 * MIN_GRADIENT_FRACTION)
        if "losses/ctr" in last:
            targets.check("last CTR over first", last["losses/ctr"] / first["losses/ctr"], at_most=0.99)


def main() -> int:
    dispatch_contestant(train_briefly)
    from reidzoo import list_models
    from reidzoo.config.overrides import parse_arguments
    from reidzoo.config.recipes import get_model_task

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--market", required=True, help="the directory that holds bounding_box_train")
    parser.add_argument("--infrared", help="simulated_infrared.csv")
    parser.add_argument("--text", help="generated_captions.csv")
    parser.add_argument("--models", nargs="+", default=list_models())
    parser.add_argument("--steps", type=int, default=200, help="at least 40, for two log entries")
    parser.add_argument("--settings", nargs="*", default=[], help="KEY=VALUE, for every model")
    arguments, targets = parser.parse_args(), Targets()
    for model in arguments.models:
        dataset = {"name": "market1501", "root": arguments.market}
        if (task := get_model_task(model)) in ("infrared", "text"):
            dataset = {"name": "table", "root": getattr(arguments, task) or parser.error(f"{model} needs --{task}")}
        settings = {"model": model, "dataset": dataset | {"holdout": HOLDOUT_IDENTITIES}}
        settings |= ({"model.pose": "template"} if model == "galm" else {}) | parse_arguments(arguments.settings)
        if not ((directory := arguments.output_directory / model) / "run/metrics.json").exists():
            run_isolated(train_briefly, settings, arguments.steps, str(directory))
        check_results(directory, targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
