"""Base classes of the losses on (features, labels), and of the terms that wrap a loss."""

from typing import Any

from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs
from reidzoo.core.errors import ReidError
from reidzoo.core.term import LossTerm, TermResult
from reidzoo.losses.inputs import can_read_values, compute_in_float32, split_heads, validate_labels, validate_positive


class EmbeddingLoss(nn.Module):
    """A loss on features and identity labels. Subclasses implement `compute_head_losses`."""

    @compute_in_float32
    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            features: `[batch, dim]`, or `[batch, heads, dim]` for the mean of each head's loss.
            labels: Integer identity labels, `[batch]`.

        Returns:
            A scalar.
        """
        heads = split_heads(features)
        validate_labels(labels, len(features), features.device)
        self._validate_inputs(heads, labels)
        return self.compute_head_losses(heads, labels.long()).mean()

    def compute_head_losses(self, heads: Tensor, labels: Tensor) -> Tensor:
        """Map float32 `heads`, `[heads, batch, dim]`, to each head's loss, `[heads]`, without validation."""
        raise NotImplementedError

    def _validate_inputs(self, heads: Tensor, labels: Tensor) -> None:
        """Override it to add a subclass's own checks."""


class ClassifierLoss(EmbeddingLoss):
    """A loss that owns a vector for each class and head, so its labels must be in `range(class_count)`."""

    def __init__(self, embedding_dim: int, class_count: int, head_count: int) -> None:
        super().__init__()
        validate_positive(embedding_dim=embedding_dim, class_count=class_count, head_count=head_count)
        self.embedding_dim, self.class_count, self.head_count = embedding_dim, class_count, head_count

    def _validate_inputs(self, heads: Tensor, labels: Tensor) -> None:
        name, (head_count, _, embedding_dim) = type(self).__name__, heads.shape
        if embedding_dim != self.embedding_dim or self.head_count not in (1, head_count):
            raise ReidError(
                f"{name} has embedding_dim={self.embedding_dim} and head_count={self.head_count}, but the features "
                f"need embedding_dim={embedding_dim} and head_count={head_count}."
            )
        if can_read_values(labels) and not 0 <= int(labels.min()) <= int(labels.max()) < self.class_count:
            raise ReidError(
                f"{name} has class_count={self.class_count}, so labels must be from 0 to {self.class_count - 1}, "
                f"got {int(labels.min())} to {int(labels.max())}. Number the identities from 0, as ImageDataset does."
            )


class WrapperTerm(LossTerm):
    """A term that delegates to `self.loss`. By default it sums an `EmbeddingLoss` over the heads, with their weights.

    Its `state_dict` is that of the loss, with no "loss." prefix, because runs store a term's tensors under those keys.
    """

    loss: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.register_state_dict_post_hook(_remove_loss_prefix)
        self.register_load_state_dict_pre_hook(_add_loss_prefix)

    def forward(self, outputs: Outputs, batch: Batch) -> TermResult:
        return self.loss.compute_head_losses(self.heads(outputs), batch.identity) @ self.shares


def _remove_loss_prefix(term: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _replace_key_prefix(state_dict, f"{prefix}loss.", prefix)


def _add_loss_prefix(term: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _replace_key_prefix(state_dict, prefix, f"{prefix}loss.")


def _replace_key_prefix(state_dict: dict[str, Tensor], old_prefix: str, new_prefix: str) -> None:
    for key in [key for key in state_dict if key.startswith(old_prefix)]:
        state_dict[new_prefix + key.removeprefix(old_prefix)] = state_dict.pop(key)
