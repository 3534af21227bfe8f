"""Build a model from a name or from weights.

`build_model` and `configure` compose the settings with the recipe. The other functions take the composed result.
"""

import logging
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from reidzoo.config.compose import compose
from reidzoo.config.overrides import Settings, nest_keys
from reidzoo.config.schema import Config, Node
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ModelOptions, PretrainedFile, ReidModel
from reidzoo.core.plugins import PluginSources, load_plugins, require_plugins
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import DatasetInfo, mask_cameras
from reidzoo.runtime.downloads import find_cached_hub_file, is_download_dry_run, report_weight_file
from reidzoo.zoo.checkpoint import open_weights
from reidzoo.zoo.download import download_verified_file
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)

ModelSource = ReidModel | str | PathLike[str]  # a model, or a value of `weights=`


def build_model(
    name: str | None = None,
    weights: str | PathLike[str] | None = None,
    *,
    preset: str | None = None,
    dataset: DatasetInfo | None = None,
    plugins: PluginSources = None,
    **options: Any,
) -> ReidModel:
    """Build a model from trained `weights`, or else with its recipe's ImageNet initialization.

    Args:
        name: One of `list_models()`, or the path of a recipe. Optional with `weights`, which name their model.
        weights: A run directory, `"hf:owner/name"`, or a checkpoint file of reidzoo, torchreid, fast-reid, TransReID,
            AGW or DEEN. The options that it stores override the recipe's.
        preset: `"paper"` (the default), or `"small"` for a small backbone and image size.
        dataset: The `info` of the dataset that you will train on. It sizes camera embeddings and vocabularies.
        plugins: Plugins that are not installed, as `load_plugins` takes them.
        **options: The `model.*` settings, such as `backbone="resnet18"` or `image_size=(128, 64)`.
            `pretrained=False` downloads nothing.

    Returns:
        A `torch.nn.Module` in eval mode, on the CPU. It maps normalized `[batch, 3, height, width]` images to a dict
        of tensors, in which `"embedding"` is `[batch, model.num_features]`.

    Raises:
        ReidError: A name or an option is unknown, or the weights do not fit the model.

    Example:
        ```python
        model = build_model("bot", pretrained=False)
        embeddings = model(torch.randn(4, 3, 256, 128))["embedding"]
        trained_model = build_model(weights="runs/my_run")
        ```
    """
    load_plugins(plugins)
    config, stored = configure(nest_keys({"model": {"name": name, **options}, "preset": preset, "weights": weights}))
    return build_configured_model(config, stored, dataset)


def configure(settings: Settings) -> tuple[Config, Weights | None]:
    """Compose `settings` with the recipe, and open the weights that either of them names.

    Returns:
        The config, in which the weights' model options override the recipe's, and the weights or None.
    """
    if settings.get("weights") is None:
        config = compose({key: value for key, value in settings.items() if key != "weights"})
        # A model without a `backbone` option is its own backbone, so its pretrained file is a complete checkpoint.
        pretrained = "backbone" not in config.model and config.model["pretrained"]
        source = config.weights or (pretrained if isinstance(pretrained, str) else None)
        if source is None:
            return config, None
        settings = {**settings, "weights": source}
    if settings.get("model", {}).get("word_vectors"):
        raise ReidError("weights= already contains word vectors. Leave out model.word_vectors.")
    stored = open_weights(str(settings["weights"]))
    return _compose_with_weights(settings, stored), stored


def resolve_model(source: ModelSource | Weights) -> ReidModel:
    """Return `source` if it is a model, and otherwise build the model that its weights describe."""
    if isinstance(source, ReidModel):
        return source
    if isinstance(source, str | PathLike):
        return build_model(weights=source)
    if not isinstance(source, Weights):
        raise ReidError(f"expected a model from build_model, or a path to weights, got {type(source).__name__}.")
    require_plugins(source.plugins, source.source)
    node = source.model if source.has_all_options else _compose_with_weights({}, source).model
    return _build_with_weights(source, node)


def build_configured_model(
    config: Config,
    stored: Weights | None,
    will_train_on: DatasetInfo | None = None,
    unknown_cameras: frozenset[str] = frozenset(),
) -> ReidModel:
    """Build the model of a composed config.

    Args:
        config: From `configure`.
        stored: The weights from `configure`, or None to initialize as `model.pretrained` says.
        will_train_on: The dataset to prepare the model for, or None for inference.
        unknown_cameras: The cameras of `will_train_on` that inherit no camera embedding from `stored`.
    """
    if stored is None:
        if not config.model["pretrained"]:
            hint = " model.pretrained=true or model.pretrained=FILE loads ImageNet weights."
            hint = hint if find_pretrained_file(config.model) else ""
            log.warning("%s starts from scratch, with random weights.%s", config.model["name"], hint)
        return _require_patch_tiling(_build_initial_model(config.model, will_train_on or DatasetInfo()))
    if will_train_on is None:
        return _build_with_weights(stored, config.model)
    model = _build_with_weights(stored, config.model, advance_rng=True)
    model.trained_before += (stored.trained_on.name,) if stored.file else ()
    model.adapt_to_dataset(replace(will_train_on, cameras=mask_cameras(will_train_on.cameras, unknown_cameras)))
    model.trained_on = will_train_on
    return model


def build_download_probe(node: Node, trained_on: DatasetInfo | None) -> ReidModel:
    """Build the model `node` only for the downloads that this causes. It reads no local file and is not trainable."""
    node = disable_pretraining(node) | {"pretrained": node["pretrained"] is True}
    with torch.random.fork_rng([]), _SkipRandomInitialization():
        return _build_initial_model(node, trained_on or DatasetInfo())


def create_model(node: Node, trained_on: DatasetInfo) -> ReidModel:
    """Call the registered constructor of the model `node`, and return the model in eval mode and channels-last."""
    model = MODELS.build(node, trained_on)
    model.name = node["name"]
    return model.eval().to(memory_format=torch.channels_last)


def disable_pretraining(node: Node) -> Node:
    """Return the model `node` without the options that load initial weights."""
    file_options = cast(ModelOptions, MODELS.parse_options(node)).pretrained_file_options
    return {key: value for key, value in node.items() if key not in file_options} | {"pretrained": False}


def _compose_with_weights(settings: Settings, stored: Weights) -> Config:
    require_plugins(stored.plugins, stored.source)
    model = {**settings.get("model", {}), "pretrained": False}
    return compose({"weights": stored.source, **settings, "model": model}, stored.model, stored.file is not None)


def _build_with_weights(stored: Weights, node: Node, advance_rng: bool = False) -> ReidModel:
    """`advance_rng` runs the random initialization that the weights replace, since a run's later draws depend on it."""
    with nullcontext() if advance_rng else _SkipRandomInitialization():
        model = create_model(disable_pretraining(node), stored.trained_on)
    if any(stored.model.get(key, node.get(key)) != node.get(key) for key in ("image_size", "stride")):
        _require_patch_tiling(model)  # only for overrides: a checkpoint's stored geometry always loads
    stored.load_into(model)
    model.checkpoint, model.trained_before = stored.file, stored.trained_before
    model.training_hashes = stored.training_hashes
    return model


def _build_initial_model(node: Node, trained_on: DatasetInfo) -> ReidModel:
    """timm loads its own pretrained weights. Those of a registered architecture are a checkpoint, loaded here."""
    pretrained = node["pretrained"]
    if pretrained is True and (pretrained_file := find_pretrained_file(node)):
        repository, filename, revision, _ = pretrained_file
        if is_download_dry_run():
            report_weight_file(f"{repository}/{filename}", find_cached_hub_file(repository, filename, revision))
            return create_model({**node, "pretrained": False}, trained_on)
        hint = f"Pass a copy of {filename} as model.pretrained=FILE, or use model.pretrained=false."
        pretrained = str(download_verified_file(*pretrained_file, hint))
    if not (isinstance(pretrained, str) and _get_architecture(node) in MODELS.list_summaries()):
        return create_model(node, trained_on)
    model = create_model({**node, "pretrained": False}, trained_on)
    open_weights(pretrained).load_into(model.get_submodule("backbone") if "backbone" in node else model)
    return model


def _get_architecture(node: Node) -> str:
    """Return the name of the network that `model.pretrained` initializes."""
    return str(node.get("backbone", node["name"]))


def find_pretrained_file(node: Node) -> PretrainedFile | None:
    """Return the file that `model.pretrained=true` loads, if the architecture is a registered one that has any."""
    if (architecture := _get_architecture(node)) not in MODELS.list_summaries():
        return None
    return cast(type[ModelOptions], MODELS.get_options_class(architecture)).get_pretrained_file(architecture, node)


def _require_patch_tiling(model: ReidModel) -> ReidModel:
    """Non-overlapping patches must cover every pixel. Overlapping patches may leave a margin."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3 and layer.padding == (0, 0):
            size, patch, stride = model.preprocessing.size, layer.kernel_size[0], layer.stride[0]
            if stride > patch:
                raise ReidError(f"a stride of {stride} skips pixels between patches. Use model.stride={patch} or less.")
            if stride == patch and any(length % patch for length in size):
                height, width = (max(1, round(length / patch)) * patch for length in size)
                raise ReidError(
                    f"patches of {patch} do not tile model.image_size={list(size)}, so its edges would be lost. "
                    f"Use model.image_size=[{height},{width}]."
                )
    return model


class _SkipRandomInitialization(TorchFunctionMode):
    """Fills parameters with zeros instead of random values, which take longer to draw than a checkpoint to read."""

    _INITIALIZERS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "erfinv_"})

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        target = arguments[0] if arguments else (keywords or {}).get("tensor")
        if isinstance(target, torch.nn.Parameter) and getattr(function, "__name__", "") in self._INITIALIZERS:
            return torch.nn.init.zeros_(target)
        return function(*arguments, **keywords or {})
