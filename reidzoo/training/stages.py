"""Build and validate every stage of a run before the first one starts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from reidzoo.config.schema import Config, Stage
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.model import ReidModel
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import Dataset
from reidzoo.losses.objective import Objective
from reidzoo.runtime.devices import Runtime
from reidzoo.training.optimization import build_optimizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedStage:
    """The components of one stage.

    Attributes:
        name: The stage's key in the recipe.
        recipe: Its settings.
        epoch_count: Its length, after scaling to `train.epochs`.
        sampler: Chooses the rows of each batch.
        objective: The loss terms.
        frozen: The submodules of the model whose parameters are not trained.
        eval_modules: The modules of the model, terms and sampler that stay in eval mode.
        networks: The auxiliary networks that callbacks have added, by name. They also stay in eval mode.
    """

    name: str
    recipe: Stage
    epoch_count: int
    sampler: Any
    objective: Objective
    frozen: Sequence[nn.Module]
    eval_modules: Sequence[nn.Module]
    networks: dict[str, nn.Module] = field(default_factory=dict)

    @contextmanager
    def freeze_parameters(self) -> Iterator[None]:
        """Turn off `requires_grad` in the `frozen` submodules until the block ends."""
        parameters = [
            parameter for module in self.frozen for parameter in module.parameters() if parameter.requires_grad
        ]
        for parameter in parameters:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad_(True)

    def set_module_modes(self, model: ReidModel) -> None:
        """Put what this stage trains in training mode, and the rest in eval mode."""
        for component in (model, self.objective, self.sampler):
            if isinstance(component, nn.Module):
                component.train()
        for module in (*self.eval_modules, *self.networks.values()):
            module.eval()


def plan_stages(config: Config, model: ReidModel, dataset: Dataset, runtime: Runtime) -> list[PlannedStage]:
    """Build the stages of `config` for `dataset.train`. Raise `ReidError` if any of them could not run."""
    is_pretrained = bool(config.weights or config.model["pretrained"])
    recipes = {name: stage for name, stage in config.stages.items() if is_pretrained or not stage.only_if_pretrained}
    if not recipes:
        raise ReidError("the recipe has no stage to train. Add one, such as stages.main.epochs=60.")
    total_epoch_count = config.train.epochs or sum(stage.epochs for stage in config.stages.values())
    epoch_counts = dict(
        zip(recipes, scale_epochs([stage.epochs for stage in recipes.values()], total_epoch_count), strict=True)
    )
    for name in (name for name, epoch_count in epoch_counts.items() if not epoch_count):
        log.warning("train.epochs=%s leaves no epoch for stage '%s'.", total_epoch_count, name)
    return build_stages(epoch_counts, config, model, dataset, runtime)


def build_stages(
    epoch_counts: Mapping[str, int], config: Config, model: ReidModel, dataset: Dataset, runtime: Runtime
) -> list[PlannedStage]:
    """Build the stages named in `epoch_counts`. A term shares its weights with an earlier one of its name and class."""
    submodules = dict(model.named_modules())
    stages: list[PlannedStage] = []
    for name, epoch_count in epoch_counts.items():
        recipe = config.stages[name]
        if not recipe.losses:
            raise ReidError(f"stage '{name}' has no loss term. Add one, such as losses.id.name=cross_entropy.")
        for submodule_name in set(recipe.freeze) - set(submodules):
            raise make_unknown_name_error("submodule to freeze", submodule_name, dict(model.named_children()))
        sampler = _build_sampler(recipe, dataset, config.train.batch_size, runtime)
        objective = Objective(recipe.losses, model.output_shapes, dataset.info).to(runtime.device)
        _require_paired_sampler(objective, sampler, recipe.sampler["name"])
        for earlier_stage in stages:
            objective.copy_shared_weights(earlier_stage.objective)

        frozen = [submodules[submodule_name] for submodule_name in recipe.freeze]
        eval_modules = [*frozen, *_list_eval_modules(objective), *_list_eval_modules(sampler)]
        if recipe.freeze_statistics:
            eval_modules += [module for module in model.modules() if isinstance(module, _BatchNorm)]
        stage = PlannedStage(name, recipe, epoch_count, sampler, objective, frozen, eval_modules)
        with stage.freeze_parameters():
            if not any(parameter.requires_grad for parameter in (*model.parameters(), *objective.parameters())):
                raise ReidError(f"stage '{name}' freezes every parameter. Remove a name from stages.{name}.freeze.")
            build_optimizer(recipe.optimizer, model, objective)  # validates its options before any stage runs
        stages.append(stage)
    return stages


def _list_eval_modules(component: Any) -> list[nn.Module]:
    """List the submodules that a component's constructor has put in eval mode."""
    return [module for module in component.modules() if not module.training] if isinstance(component, nn.Module) else []


def _build_sampler(recipe: Stage, dataset: Dataset, batch_size: int, runtime: Runtime) -> Any:
    node = recipe.sampler
    if node.get("refill", False) is None:  # its default depends on the dataset
        node = node | {"refill": dataset.is_custom}
    sampler, process_count = SAMPLERS.build(node, dataset.train, batch_size), runtime.world.size
    group_count = getattr(sampler, "groups_per_batch", batch_size)  # identities or pairs
    if group_count % process_count:
        group_size = batch_size // group_count
        raise ReidError(
            f"train.batch_size={batch_size} is {group_count} groups of {group_size} rows, which cannot be divided "
            f"evenly between {process_count} processes. Use "
            f"train.batch_size={-(-group_count // process_count) * process_count * group_size}, or fewer processes."
        )
    return sampler.to(runtime.device) if isinstance(sampler, nn.Module) else sampler


def _require_paired_sampler(objective: Objective, sampler: Any, sampler_name: str) -> None:
    for name, term in zip(objective.names, objective.terms, strict=True):
        if (modality := getattr(term, "pairs_with", None)) not in (None, getattr(sampler, "pairs_with", None)):
            raise ReidError(
                f"the loss term '{name}' compares visible rows with {modality.name.lower()} ones, which "
                f"sampler={sampler_name} does not pair. Keep the recipe's sampler, or use losses.{name}=false."
            )


def scale_epochs(epoch_counts: Sequence[int], total: int) -> list[int]:
    """Scale `epoch_counts` to sum to `total`, with at least one each. If `total` is too small, the longest get one."""
    indices = range(len(epoch_counts))
    if total < len(epoch_counts):
        longest = sorted(indices, key=lambda index: (epoch_counts[index], index))[-total:]
        return [int(index in longest) for index in indices]
    scaled_counts: list[int] = []
    for index in reversed(indices):
        remaining = total - sum(scaled_counts)
        proportional = round(remaining * epoch_counts[index] / sum(epoch_counts[: index + 1]))
        scaled_counts.insert(0, min(remaining, max(1, min(proportional, remaining - index))))
    return scaled_counts
