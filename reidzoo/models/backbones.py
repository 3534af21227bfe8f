"""Builds timm networks as backbones, with pretrained weights from the Hub or a file, and adapts them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.runtime.downloads import (
    DownloadError,
    find_cached_hub_file,
    find_cached_url,
    is_download_dry_run,
    report_weight_file,
)
from reidzoo.runtime.state_files import read_state_dict

# Hub repositories that hold the same tensors as timm's, in the transformers library's layout.
FALLBACK_REPOSITORIES = {"vit_base_patch16_224.orig_in21k_ft_in1k": "google/vit-base-patch16-224"}
TIMM_WRAPPER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "encoder")  # in timm's order of preference
TRANSFORMERS_VIT_RENAMES = {  # applied in order
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"attention\.attention\.query": "attn.qkv",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
}


def timm_backbone(name: str, pretrained: bool | str, **settings: Any) -> Any:
    """Build a timm network without its classifier.

    Args:
        name: A timm model name, optionally with a tag, such as "resnet50.tv_in1k".
        pretrained: True downloads its pretrained weights, False starts from random weights, and a path reads that file.
        **settings: More arguments for `timm.create_model`.

    Raises:
        ReidError: If the name is unknown, or the pretrained weights cannot be loaded.

    Example:
        ```python
        backbone = timm_backbone(options.backbone, options.pretrained)
        maps = backbone.forward_features(batch.images)
        ```
    """
    import timm  # the import takes seconds, and some models do not need it

    # A source prefix such as `hf-hub:` would let a checkpoint's stored options choose what is downloaded.
    if ":" in name:
        raise ReidError(
            f"model.backbone must be a plain timm name, not '{name}'. Give weights as model.pretrained=FILE."
        )
    if not timm.is_model(name):
        raise make_unknown_name_error("timm backbone", name, timm.list_models())
    tagged_names = timm.list_pretrained(name.partition(".")[0])
    if "." in name and name not in tagged_names:
        raise make_unknown_name_error("timm backbone", name, tagged_names)
    if isinstance(pretrained, str):
        if not (file := Path(pretrained).expanduser()).is_file():
            raise ReidError(f"model.pretrained={pretrained} is not a file. Give true, false or a file of timm weights.")
        return _build_from_file(name, file, settings)
    if pretrained and not is_download_dry_run():
        backbone = _build_from_download(name, settings)
    else:
        backbone = timm.create_model(name, pretrained=False, num_classes=0, **settings)
    if pretrained:
        source = backbone.pretrained_cfg.get("hf_hub_id") or backbone.pretrained_cfg.get("url") or name
        report_weight_file(source, next(iter(list_cached_weights(name)), None))
    return backbone


def list_cached_weights(name: str) -> list[Path]:
    """List the cached files from which `timm_backbone(name, True)` can load, the preferred one first."""
    import timm

    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:  # a plugin's backbone need not be timm's
        return []
    paths = []
    if config and config.hf_hub_id:
        repository, _, revision = config.hf_hub_id.partition("@")
        filename = config.hf_hub_filename or "pytorch_model.bin"
        safe_filename = re.sub(r"(?:pytorch_)?(model)?\.bin$", r"\1.safetensors", filename)
        paths = [find_cached_hub_file(repository, file, revision or None) for file in (safe_filename, filename)]
    elif config and isinstance(config.url, str):
        paths = [find_cached_url(config.url)]
    if name in FALLBACK_REPOSITORIES:
        paths.append(find_cached_hub_file(FALLBACK_REPOSITORIES[name], "model.safetensors"))
    return [path for path in paths if path]


def _build_from_download(name: str, settings: Mapping[str, Any]) -> Any:
    import timm

    random_state = torch.get_rng_state()
    try:
        return timm.create_model(name, pretrained=True, num_classes=0, **settings)
    except TypeError:
        raise
    except Exception as error:  # the Hub client, torch and safetensors share no base class
        reason = _summarize_error(error)
    torch.set_rng_state(random_state)  # a seed must give the same model from either repository
    if (fallback_file := _download_fallback(name)) is None:
        raise DownloadError(
            f"cannot get the pretrained weights of {name} ({reason}). Run `reidzoo download` on a machine that reaches "
            "huggingface.co, or give their file as model.pretrained=FILE, or start from random weights with "
            "model.pretrained=false."
        )
    return _build_from_file(name, fallback_file, settings)


def _download_fallback(name: str) -> Path | None:
    """Return the file from `FALLBACK_REPOSITORIES`, or None if `name` has no entry or the download fails."""
    from huggingface_hub import hf_hub_download

    if name in FALLBACK_REPOSITORIES:
        with suppress(Exception):  # the caller reports the error from timm's repository
            return Path(hf_hub_download(FALLBACK_REPOSITORIES[name], "model.safetensors"))
    return None


def _build_from_file(name: str, file: Path, settings: Mapping[str, Any]) -> Any:
    import timm

    state_dict = timm.models.clean_state_dict(read_state_dict(file, TIMM_WRAPPER_KEYS))
    try:
        if not state_dict:  # timm would download its own weights
            raise ValueError("it contains no state_dict")
        state_dict = convert_transformers_vit(state_dict)
        overlay = {"state_dict": dict(state_dict)}
        backbone: Any = timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **settings
        )
        _check_parameters_loaded(backbone, state_dict)
    except (RuntimeError, ValueError, LookupError, AssertionError) as error:
        raise ReidError(
            f"{file} does not fit {name} ({_summarize_error(error)}). Check model.backbone and model.pretrained."
        ) from None
    del backbone.pretrained_cfg["state_dict"]  # or the model would retain a second copy of its weights
    return backbone


def _check_parameters_loaded(backbone: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """With `num_classes=0` timm ignores missing keys, which would leave their parameters random."""
    missing = {name: value for name, value in backbone.named_parameters() if name not in state_dict}
    # timm renames the keys of some layouts, such as CLIP's, so a missing name can still have been loaded.
    matrices = [value for value in missing.values() if value.ndim > 1 and value.any()]
    if missing and not any(torch.equal(matrix, value) for matrix in matrices for value in state_dict.values()):
        raise ValueError(f"missing tensors: {format_items(missing)}")


def convert_transformers_vit(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a ViT from the transformers library's layout to timm's. Other layouts are returned unchanged."""
    if not any(name.removeprefix("vit.") == "embeddings.cls_token" for name in state_dict):
        return state_dict
    converted = {}
    for name, value in state_dict.items():
        if re.search(r"^classifier\.|pooler\.|mask_token|\.(key|value)\.", name):
            continue
        if ".query." in name:
            value = torch.cat([state_dict[name.replace("query", part)] for part in ("query", "key", "value")])
        for pattern, replacement in TRANSFORMERS_VIT_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        converted[name] = value
    return converted


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def convolutional_map(backbone: Any, image_size: tuple[int, int], last_stride: int) -> tuple[int, ...]:
    """Set a CNN's last stride in place, and return the `(channels, height, width)` of its final feature map.

    Args:
        backbone: A CNN from `timm_backbone`.
        image_size: The input's `(height, width)`.
        last_stride: 1 removes the last downsampling, and 2 keeps it.

    Example:
        ```python
        channel_count, height, width = convolutional_map(backbone, (256, 128), last_stride=1)  # 2048, 16, 8
        ```
    """
    try:
        if last_stride == 1:
            remove_last_stride(backbone, image_size)
        shape = _compute_final_map_shape(backbone, image_size)
    except (RuntimeError, AssertionError):
        shape = ()
    if len(shape) != 3 or shape[0] != backbone.num_features:
        raise ReidError(
            f"{backbone.pretrained_cfg['architecture']} gives no convolutional map at {image_size} with last stride "
            f"{last_stride}. Try model.last_stride=2 or another CNN, or choose a model for transformer backbones."
        )
    return shape


def compute_output_dim(backbone: Any, image_size: Sequence[int]) -> int:
    """Return the dimension of the pooled output of `backbone` for `image_size`. It leaves `backbone` in eval mode."""
    try:
        with torch.no_grad():
            return backbone.eval()(torch.zeros(1, 3, *image_size)).shape[1]
    except (RuntimeError, AssertionError):
        name = backbone.pretrained_cfg["architecture"]
        raise ReidError(
            f"{name} cannot read images of {list(image_size)}. Change model.image_size, or use a CNN."
        ) from None


def _compute_final_map_shape(backbone: Any, image_size: tuple[int, int]) -> tuple[int, ...]:
    """Return the shape of one image's features, without updating batch statistics."""
    was_training = backbone.training
    with torch.no_grad():
        shape = backbone.eval().forward_features(torch.zeros(1, 3, *image_size)).shape[1:]
    backbone.train(was_training)
    return tuple(shape)


def remove_last_stride(backbone: nn.Module, image_size: tuple[int, int]) -> None:
    """Double the final feature map's size in place. Unlike timm's `output_stride=16`, it adds no dilation."""
    output_sizes: dict[nn.Module, torch.Size] = {}
    strided_types = (nn.Conv2d, nn.AvgPool2d, nn.MaxPool2d)
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: output_sizes.update({layer: output.shape[2:]}))
        for layer in backbone.modules()
        if isinstance(layer, strided_types) and layer.stride in (2, (2, 2))
    ]
    final_size = _compute_final_map_shape(backbone, image_size)[1:]
    for hook in hooks:
        hook.remove()
    for name, layer in list(backbone.named_modules()):
        if output_sizes.get(layer) == final_size:
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
            else:
                backbone.set_submodule(name, nn.Identity())


def fold_batch_norms(network: nn.Module) -> None:
    """Fuse each batch norm into the convolution before it, in place, for inference.

    Only the layers of an `nn.Sequential` or a timm ResNet are fused, because their order is known.

    Args:
        network: A module in eval mode.

    Example:
        ```python
        def fold(self):
            fold_batch_norms(self.backbone)
        ```
    """
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    for module in list(network.modules()):
        if type(module) is nn.Sequential:
            pairs = list(pairwise(name for name, _ in module.named_children()))
        else:
            has_numbered_layers = type(module) in (BasicBlock, Bottleneck, ResNet)
            pairs = [(f"conv{index}", f"bn{index}") for index in (1, 2, 3) if has_numbered_layers]
        for conv, norm in pairs:
            layers = getattr(module, conv, None), getattr(module, norm, None)
            if type(layers[0]) is nn.Conv2d and type(layers[1]) is nn.BatchNorm2d:
                setattr(module, conv, fuse_conv_bn_eval(layers[0], layers[1]))
                setattr(module, norm, nn.Identity())
