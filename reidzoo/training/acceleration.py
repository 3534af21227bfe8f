"""Decide whether a stage uses `train.cuda_graph` and `train.compile`, and how much GPU memory its images may take."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from reidzoo.config.schema import FUSED_OPTIMIZERS, TrainOptions
from reidzoo.core.errors import format_items
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import Modality
from reidzoo.runtime import cuda_graph
from reidzoo.runtime.devices import Runtime
from reidzoo.training.stages import PlannedStage
from reidzoo.training.step import StepMode

log = logging.getLogger(__name__)

MIN_STEPS_TO_COMPILE = 10_000  # an estimate of where the time saved exceeds the compilation time
MAX_IMAGE_MEMORY_FRACTION = 0.25  # of the free GPU memory; the activations need the rest


def list_uncapturable_components(model: ReidModel, stage: PlannedStage, augmentations: Mapping[str, Any]) -> list[str]:
    """Describe each component that keeps the step of `stage` from being captured. `augmentations` is keyed by name."""
    sampler_description = f"sampler={stage.recipe.sampler['name']}"
    components = {f"model={model.name}": model, sampler_description: stage.sampler}
    components |= {
        f"losses.{name}": term for name, term in zip(stage.objective.names, stage.objective.terms, strict=True)
    }
    components |= {f"augment.{name}": augmentation for name, augmentation in augmentations.items()}
    components |= {f"the network '{name}'": network for name, network in stage.networks.items()}
    descriptions = [name for name, value in components.items() if not cuda_graph.declares_cuda_graph_support(value)]
    if model.splits_by_modality and getattr(stage.sampler, "pairs_with", None) is not Modality.INFRARED:
        descriptions.append(f"model={model.name} with {sampler_description}")  # the split varies between batches
    if stage.recipe.optimizer.name not in FUSED_OPTIMIZERS:  # most of timm's count their steps on the host
        descriptions.append(f"optimizer={stage.recipe.optimizer.name}")
    return descriptions


def select_step_mode(
    options: TrainOptions,
    model: ReidModel,
    stage: PlannedStage,
    augmentations: Mapping[str, Any],
    runtime: Runtime,
    step_count: int,
) -> StepMode:
    """Resolve `options.compile` and `options.cuda_graph` for a stage that has about `step_count` steps left."""
    if not cuda_graph.is_graph_device(runtime.device) or runtime.world.size > 1:
        return StepMode()
    if options.activation_checkpointing:  # it saves and restores the random state and the buffers on the host
        if True in (options.cuda_graph, options.compile):
            log.warning("train.activation_checkpointing turns off train.cuda_graph and train.compile.")
        return StepMode()
    uncapturable = list_uncapturable_components(model, stage, augmentations)
    if uncapturable and options.cuda_graph is True:
        log.warning(
            "Stage '%s' runs without train.cuda_graph, because supports_cuda_graph is not declared by %s.",
            stage.name,
            format_items(uncapturable),
        )
    if options.compile == "auto":
        use_compiler = not uncapturable and step_count >= MIN_STEPS_TO_COMPILE and _probe_compiler(runtime.device)
    else:
        use_compiler = options.compile and not hasattr(stage.sampler, "on_step")
    return StepMode(use_compiler, bool(options.cuda_graph) and not uncapturable)


def get_max_image_bytes(device: torch.device) -> float:
    """Return how much of the memory of `device` the decoded training images may take."""
    torch.cuda.empty_cache()  # so that memory cached by an earlier run counts as free
    return MAX_IMAGE_MEMORY_FRACTION * torch.cuda.mem_get_info(device.index)[0]


def _probe_compiler(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values + 1)(torch.zeros(2, device=device))
    except Exception as error:  # Triton, a C compiler or Python's headers may be missing, each with its own error
        log.warning("Training without torch.compile, which failed: %s", str(error).strip().partition("\n")[0][:200])
        return False
    return True
