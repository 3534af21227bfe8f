"""torchvision's Keypoint R-CNN, applied to person crops."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reidzoo.core.batch import Preprocessing
from reidzoo.core.model import IMAGENET_STATISTICS
from reidzoo.runtime.downloads import DownloadError, find_cached_url, report_weight_file
from reidzoo.runtime.state_files import read_state_dict

log = logging.getLogger(__name__)

PREPROCESSING = Preprocessing((256, 128), "bilinear", IMAGENET_STATISTICS["mean"], IMAGENET_STATISTICS["std"])


@torch.no_grad()
def predict_keypoints(detector: Any, images: Tensor) -> Tensor:
    """Predict each crop's 17 COCO keypoints. The crop is the person's box, so the detection stage is skipped.

    Args:
        detector: The Keypoint R-CNN.
        images: `[n, 3, height, width]`, normalized with `PREPROCESSING`.

    Returns:
        `[n, 17, 3]`: x and y as fractions of the crop's size, and a confidence.
    """
    from torchvision.models.detection.roi_heads import keypointrcnn_inference

    heads, (height, width) = detector.roi_heads, images.shape[2:]
    boxes = [images.new_tensor([[0, 0, width, height]])] * len(images)
    pooled = heads.keypoint_roi_pool(detector.backbone(images), boxes, [(height, width)] * len(images))
    points, logits = map(
        torch.cat, keypointrcnn_inference(heads.keypoint_predictor(heads.keypoint_head(pooled)), boxes)
    )
    return torch.cat([points[..., :2] / boxes[0][0, 2:], logits.sigmoid()[..., None]], dim=2)


def load_keypoint_detector(weights: str, device: torch.device) -> Any:
    """Load Keypoint R-CNN in eval mode. `weights` is `"coco"`, `"random"` or the path of a state dict."""
    from torchvision.models.detection import KeypointRCNN_ResNet50_FPN_Weights, keypointrcnn_resnet50_fpn

    if weights == "random":
        log.warning("The keypoint detector has random weights, so its keypoints are meaningless.")
    try:
        detector = keypointrcnn_resnet50_fpn(weights="COCO_V1" if weights == "coco" else None, weights_backbone=None)
        if weights not in ("coco", "random"):
            detector.load_state_dict(read_state_dict(Path(weights).expanduser()))
            for layer in detector.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.eps = 1e-30  # COCO_V1 was trained with eps=0, which BatchNorm2d rejects
    except (OSError, RuntimeError) as error:
        raise DownloadError(
            f"cannot get Keypoint R-CNN's weights ({str(error).splitlines()[0]}). Connect to download.pytorch.org, "
            "or pass torchvision's keypointrcnn_resnet50_fpn file instead of coco."
        ) from None
    if weights == "coco":
        url = KeypointRCNN_ResNet50_FPN_Weights.COCO_V1.url
        report_weight_file(url, find_cached_url(url))
    return detector.eval().to(device, memory_format=torch.channels_last)
