"""Losses as `nn.Module`s on tensors, one per file. Each file also has the term that registers its loss for recipes.

Every loss computes in float32, also under autocast, and returns a scalar. Give the optimizer a loss's parameters
as well as the model's, and move the loss to the model's device.

Example:
    ```python
    from reidzoo.losses import ArcFaceLoss, TripletLoss

    triplet_loss, arcface_loss = TripletLoss(margin=0.3), ArcFaceLoss(embedding_dim=512, class_count=751)
    loss = triplet_loss(features, labels) + arcface_loss(features, labels)
    ```
"""

from reidzoo.losses.arcface import ArcFaceLoss
from reidzoo.losses.center import CenterLoss
from reidzoo.losses.circle import CircleLoss
from reidzoo.losses.cosface import CosFaceLoss
from reidzoo.losses.cpm import CenterGuidedPairMiningLoss
from reidzoo.losses.cross_entropy import CrossEntropyLoss
from reidzoo.losses.ctr import ClassTokenRegularizationLoss
from reidzoo.losses.gfl import GlobalFeatureLearningLoss
from reidzoo.losses.instance import InstanceLoss
from reidzoo.losses.large_margin import LargeMarginLoss
from reidzoo.losses.match import MatchLoss
from reidzoo.losses.orthogonal import OrthogonalLoss
from reidzoo.losses.part_identity import PartIdentityLoss
from reidzoo.losses.ranking import RankingLoss
from reidzoo.losses.supervised_contrastive import SupervisedContrastiveLoss
from reidzoo.losses.triplet import TripletLoss

__all__ = [
    "ArcFaceLoss",
    "CenterGuidedPairMiningLoss",
    "CenterLoss",
    "CircleLoss",
    "ClassTokenRegularizationLoss",
    "CosFaceLoss",
    "CrossEntropyLoss",
    "GlobalFeatureLearningLoss",
    "InstanceLoss",
    "LargeMarginLoss",
    "MatchLoss",
    "OrthogonalLoss",
    "PartIdentityLoss",
    "RankingLoss",
    "SupervisedContrastiveLoss",
    "TripletLoss",
]
