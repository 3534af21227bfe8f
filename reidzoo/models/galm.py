"""GALM: text-to-image matching at three levels (global, uni-local and bi-local), guided by the body's pose.

Jing et al., "Pose-Guided Joint Global and Attentive Local Matching Network for Text-Based Person Search", 2018.

Our choices (see docs/text.md):

- A region is selected if the softmax of its cosine is at least 1/24. The best region always is.
- The local scores are divided by their 24 regions and 6 parts, in both training and testing.
- The pose maps are Gaussians with a standard deviation of 1/48 of the image's height.
- Noun phrases come from a list of boundary words (`phrases.py`), not from a parser.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize, pad
from torch.nn.utils.rnn import pack_padded_sequence

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.blocks import Layers
from reidzoo.core.errors import ReidError
from reidzoo.core.model import Attention, ImageSize
from reidzoo.core.options import Fraction
from reidzoo.core.registry import MODELS
from reidzoo.core.samples import KEYPOINTS, POSE, DatasetInfo
from reidzoo.core.text import parse_caption
from reidzoo.models.backbones import convolutional_map, fold_batch_norms, timm_backbone
from reidzoo.models.phrases import extract_noun_phrases
from reidzoo.models.pose_maps import PART_KEYPOINTS, PoseCnn, create_template_keypoints, render_confidence_maps
from reidzoo.models.text import PADDING, PairModel, TextOptions
from reidzoo.runtime.matmul import compute_dot_products_any_size

GRID = (6, 4)
REGION_COUNT = GRID[0] * GRID[1]
PART_COUNT = len(PART_KEYPOINTS)


class GalmOptions(TextOptions):
    """The options of `model=galm`."""

    backbone: str = "resnet50.tv_in1k"
    image_size: ImageSize = (384, 128)
    last_stride: Literal[1, 2] = 2
    pose: Literal["keypoints", "template"] = "keypoints"  # the template is one fixed skeleton for every image
    channels: PositiveInt = 512  # the dimension of a region's feature
    hidden: PositiveInt = 512  # the LSTM's hidden size in each direction
    width: PositiveInt = 1024  # the dimension of each branch's matching space
    pose_channels: PositiveInt = 32
    max_phrases: PositiveInt = 10
    uni_local: bool = True  # match the sentence with regions
    bi_local: bool = True  # match noun phrases with body parts
    hard_attention: bool = True  # select regions by `threshold` instead of weighting them
    threshold: Fraction = 1 / REGION_COUNT
    pose_input: bool = True  # give the backbone the keypoints' confidence maps with the image
    local_weights: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)  # of the two local scores, at test time


def compute_uni_local_scores(sentences: Tensor, regions: Tensor, threshold: float | None) -> Tensor:
    """Return the paper's S_u / 24, `[captions, images]`.

    Args:
        sentences: Unit vectors, `[captions, dim]`.
        regions: Unit vectors, `[images, 24, dim]`.
        threshold: The smallest softmax weight of a selected region. None weights all regions by their softmax.
    """
    cosines = compute_dot_products_any_size(sentences, regions.transpose(0, 1).flatten(0, 1))
    cosines = cosines.unflatten(1, (REGION_COUNT, -1))
    weighted = cosines * compute_region_weights(cosines, threshold)
    return weighted.sum(1) if threshold is None else weighted.mean(1)


def compute_region_weights(cosines: Tensor, threshold: float | None) -> Tensor:
    """Return the softmax over dimension 1, or with `threshold` a mask of the regions that reach it and of the best."""
    weights = cosines.softmax(1)
    return weights if threshold is None else weights.ge(weights.amax(1, keepdim=True).clamp(max=threshold))


def compute_bi_local_scores(phrases: Tensor, parts: Tensor, part_regions: Tensor) -> Tensor:
    """Return the paper's S_b / 6, `[captions, images]`.

    Args:
        phrases: `[captions, phrases, dim]`, padded with rows of zeros.
        parts: Each body part's pose feature, as unit vectors, `[images, 6, dim]`.
        part_regions: Each body part's attended region feature, as unit vectors, `[images, 6, dim]`.
    """
    # The Gram matrix gives each attended phrase's norm, so that vector is never built for each pair.
    gram = phrases @ phrases.mT
    squared_norms = gram.diagonal(0, 1, 2)[..., None]
    part_products, region_products = (
        compute_dot_products_any_size(phrases.flatten(0, 1), vectors.transpose(0, 1).flatten(0, 1)).unflatten(
            0, phrases.shape[:2]
        )
        for vectors in (parts, part_regions)
    )
    # The softmax's denominator cancels in the cosine.
    weights = (part_products * squared_norms.clamp(min=1e-12).rsqrt()).exp()
    cosines = (weights * region_products).sum(1) * (weights * (gram @ weights)).sum(1).clamp(min=1e-12).rsqrt()
    return cosines.unflatten(1, (PART_COUNT, -1)).mean(1)


def compute_part_weights(parts: Tensor, items: Tensor) -> Tensor:
    """Return the softmax of each part's cosines with the `items`, `[batch, parts, items]`. Zero rows are padding."""
    cosines = normalize(parts, dim=2) @ normalize(items, dim=2).mT
    return cosines.masked_fill(~items.any(2)[:, None], -torch.inf).softmax(2)


def pool_by_part(parts: Tensor, items: Tensor) -> Tensor:
    """Return each part's attention-weighted mean of the `items`, `[batch, parts, dim]`."""
    return compute_part_weights(parts, items) @ items


@MODELS.register("galm", GalmOptions)
class Galm(PairModel):
    """Matches the sentence with the whole image and with its regions, and noun phrases with body parts.

    The training outputs are `branches`, `[images + captions, branches, width]`, `scores`,
    `[branches, captions, images]`, and `pose`, `[images, 6, width]`.
    """

    options: GalmOptions
    retrieval_outputs = ("global", "regions", "parts", "part_regions", "sentence", "phrases", "length")
    averages_mirror_images = False  # mirroring moves each region to another index
    missing_keypoints_hint = "Or use one fixed skeleton for all images, with model.pose=template."
    block = (256, 64)
    template_keypoints: Tensor

    def __init__(self, options: GalmOptions, trained_on: DatasetInfo) -> None:
        super().__init__(options, trained_on, timm_backbone(options.backbone, options.pretrained))
        map_channels = convolutional_map(self.backbone, options.image_size, options.last_stride)[0]
        region_dim, matching_dim = options.channels, options.width
        self.stem = _extract_stem(self.backbone, KEYPOINTS * options.pose_input)
        self.reduce = nn.Identity() if map_channels == region_dim else nn.Conv2d(map_channels, region_dim, 1)
        self.lstm = nn.LSTM(options.word_width, options.hidden, batch_first=True, bidirectional=True)
        self.local_branches = [name for name in ("uni_local", "bi_local") if getattr(options, name)]
        input_dims = {"global": GRID[0] * region_dim} | dict.fromkeys(self.local_branches, region_dim)
        self.image_spaces = nn.ModuleDict({name: nn.Linear(dim, matching_dim) for name, dim in input_dims.items()})
        self.text_spaces = nn.ModuleDict({name: nn.Linear(2 * options.hidden, matching_dim) for name in input_dims})
        if options.bi_local:
            self.pose_cnn = PoseCnn(options.pose_channels, matching_dim, options.image_size[1] / options.image_size[0])
        self.threshold = options.threshold if options.hard_attention else None
        self.register_buffer("template_keypoints", create_template_keypoints(), persistent=False)

        uses_pose = options.pose_input or options.bi_local
        self.uses_keypoints = uses_pose and options.pose == "keypoints"
        self.variant = "pose-free: one fixed skeleton" if uses_pose and not self.uses_keypoints else ""
        branch_shape = OutputShape(matching_dim, (1.0,) * len(input_dims))
        self.output_shapes = {"branches": branch_shape, "scores": branch_shape}
        self.output_shapes["pose"] = OutputShape(matching_dim, (1.0,) * (PART_COUNT if options.bi_local else 1))

    def list_layers(self) -> Layers:
        """The backbone's layers, with its first convolution, which is in `stem`."""
        first_layer, *later_layers = super().list_layers()
        return [[*self.stem[0].parameters(), *first_layer], *later_layers]

    def tokenize(self, captions: Sequence[str]) -> Tensor:
        """Return the token ids of each sentence and then of its phrases, `[captions, 1 + max_phrases, max_words]`."""
        phrase_count = self.options.max_phrases * self.options.bi_local
        rows = (
            [parse_caption(caption), *extract_noun_phrases(caption), *[[]] * phrase_count][: 1 + phrase_count]
            for caption in captions
        )
        return torch.tensor([[self.convert_words_to_ids(words) for words in row] for row in rows])

    def encode_images(self, batch: Batch) -> Outputs:
        maps = self._compute_feature_maps(batch)
        with self._disable_autocast():
            return self._project_feature_maps(maps.float(), self._get_keypoints(batch))

    def encode_captions(self, tokens: Tensor) -> Outputs:
        with self._disable_autocast():
            return self._encode_tokens(tokens)

    def compare(self, images: Outputs, captions: Outputs, batch: Batch) -> Outputs:
        with self._disable_autocast():
            pooled = [(images["global"], captions["global"])]
            if self.options.uni_local:
                pooled.append((images["mean_region"], captions["sentence"]))
            if self.options.bi_local:
                pooled.append((images["mean_part"], pool_by_part(images["pose"], captions["phrases"]).mean(1)))
            return {
                "branches": torch.stack([torch.cat(pair) for pair in pooled], dim=1),
                "scores": torch.stack(self._compute_branch_scores(captions, images)),
                "pose": images.get("pose", images["global"]),
            }

    def pair_scores(self, captions: Outputs, images: Outputs) -> Tensor:
        if self.options.bi_local:
            captions = captions | {"phrases": captions["phrases"][:, : int(captions["length"].max())]}
        weights = dict(zip(("uni_local", "bi_local"), self.options.local_weights, strict=True))
        global_scores, *local_scores = self._compute_branch_scores(captions, images)
        weighted = (weights[name] * scores for name, scores in zip(self.local_branches, local_scores, strict=True))
        return sum(weighted, global_scores)

    def compute_attention(self, caption: str, batch: Batch) -> Attention:
        """Return the sentence's regions, then each body part's, titled with the phrase that the part weights most."""
        maps, region_maps = self._compute_feature_maps(batch), {}
        image = self._project_feature_maps(maps, self._get_keypoints(batch))
        text = self._encode_tokens(self.tokenize([caption]))
        if self.options.uni_local:
            cosines = normalize(text["sentence"]) @ image["regions"][0].T
            region_maps["sentence"] = compute_region_weights(cosines, self.threshold).view(GRID)
        if self.options.bi_local:
            regions = self.image_spaces["bi_local"](_pool_regions(maps).flatten(1, 2))
            region_weights, phrase_weights = (
                compute_part_weights(image["pose"], items)[0] for items in (regions, text["phrases"])
            )
            phrases, best_indices = extract_noun_phrases(caption), phrase_weights.argmax(1).tolist()
            for part, weights, index in zip(PART_KEYPOINTS, region_weights, best_indices, strict=True):
                region_maps[f"{part}: {' '.join(phrases[index])}"] = weights.view(GRID)
        return replace(super().compute_attention(caption, batch), region_maps=region_maps)

    def fold(self) -> None:
        fold_batch_norms(self)

    def _disable_autocast(self) -> torch.autocast:
        """Cosines need float32."""
        return torch.autocast("cuda" if self.template_keypoints.is_cuda else "cpu", enabled=False)

    def _get_keypoints(self, batch: Batch) -> Tensor:
        """Return `[images, 14, 3]`, or the template as one row that broadcasts."""
        if self.uses_keypoints and POSE not in batch.extras:
            raise ReidError(f"galm needs keypoints, as `batch.extras[{POSE!r}]`, or model.pose=template.")
        return batch.extras[POSE][: len(batch.images)] if self.uses_keypoints else self.template_keypoints[None]

    def _compute_feature_maps(self, batch: Batch) -> Tensor:
        x = self.stem[0](batch.images)
        if self.options.pose_input:
            x = x + self.stem[1](render_confidence_maps(self._get_keypoints(batch), self.options.image_size))
        return self.reduce(self.backbone.forward_features(x))

    def _project_feature_maps(self, maps: Tensor, keypoints: Tensor) -> Outputs:
        grid = _pool_regions(maps)
        outputs = {"global": self.image_spaces["global"](grid.mean(2).flatten(1))}
        regions = {name: self.image_spaces[name](grid.flatten(1, 2)) for name in self.local_branches}
        if self.options.uni_local:
            outputs |= {"regions": normalize(regions["uni_local"], dim=2), "mean_region": regions["uni_local"].mean(1)}
        if self.options.bi_local:
            pose = self.pose_cnn(keypoints).expand(len(maps), -1, -1)
            part_regions = pool_by_part(pose, regions["bi_local"])
            outputs |= {"pose": pose, "mean_part": part_regions.mean(1)}
            outputs |= {"parts": normalize(pose, dim=2), "part_regions": normalize(part_regions, dim=2)}
        return outputs

    def _encode_tokens(self, tokens: Tensor) -> Outputs:
        device, lengths = self.words.weight.device, (tokens != PADDING).sum(2)
        has_words = lengths > 0
        words = self.words(tokens[has_words][:, : int(lengths.max())].to(device, non_blocking=True))
        packed = pack_padded_sequence(words, lengths[has_words], batch_first=True, enforce_sorted=False)
        final_states = self.lstm(packed)[1][0].transpose(0, 1).flatten(1)
        # Each sequence's index in `final_states`, counted from 1, with 0 for padding.
        indices = (has_words.flatten().cumsum(0).view_as(has_words) * has_words).to(device, non_blocking=True)
        sentence = final_states[indices[:, 0] - 1]
        outputs = {
            "global": self.text_spaces["global"](sentence),
            "length": has_words[:, 1:].sum(1).to(device, non_blocking=True),
        }
        if self.options.uni_local:
            outputs["sentence"] = self.text_spaces["uni_local"](sentence)
        if self.options.bi_local:
            outputs["phrases"] = pad(self.text_spaces["bi_local"](final_states), (0, 0, 1, 0))[indices[:, 1:]]
        return outputs

    def _compute_branch_scores(self, captions: Outputs, images: Outputs) -> list[Tensor]:
        scores = [compute_dot_products_any_size(normalize(captions["global"]), normalize(images["global"]))]
        if self.options.uni_local:
            scores.append(compute_uni_local_scores(normalize(captions["sentence"]), images["regions"], self.threshold))
        if self.options.bi_local:
            scores.append(compute_bi_local_scores(captions["phrases"], images["parts"], images["part_regions"]))
        return scores


def _pool_regions(maps: Tensor) -> Tensor:
    """Pool `[batch, channels, height, width]` to `[batch, *GRID, channels]`."""
    return adaptive_avg_pool2d(maps, GRID).permute(0, 2, 3, 1)


def _extract_stem(backbone: Any, pose_channel_count: int) -> nn.ModuleList:
    """Move the first convolution out of `backbone`, so that it trains while the backbone is frozen.

    A second convolution, for the pose maps, starts at zero. The sum of the two is one convolution over all channels.
    """
    name = backbone.pretrained_cfg["first_conv"]
    conv = backbone.get_submodule(name) if isinstance(name, str) else None
    if conv is None or type(conv).__name__ != "Conv2d":
        raise ReidError("galm needs a model.backbone that starts with one nn.Conv2d, such as a ResNet or a VGG.")
    backbone.set_submodule(name, nn.Identity())
    stem = nn.ModuleList([conv])
    if pose_channel_count:
        pose_conv = nn.Conv2d(
            pose_channel_count, conv.out_channels, conv.kernel_size, conv.stride, conv.padding, bias=False
        )
        nn.init.zeros_(pose_conv.weight)
        stem.append(pose_conv)
    return stem
