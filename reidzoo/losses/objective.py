"""The objective of one training stage: its named, weighted loss terms."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs, OutputShape
from reidzoo.core.errors import ReidError
from reidzoo.core.registry import LOSSES
from reidzoo.core.samples import DatasetInfo
from reidzoo.core.term import Diagnostics, TermResult


class Objective(nn.Module):
    """Builds a stage's loss terms and computes their weighted values.

    Args:
        nodes: Each term's config node by its key in the recipe, as in `{"id": {"name": "cross_entropy"}}`.
        shapes: The model's `output_shapes`.
        info: The training set's description, which sizes the classifiers.
    """

    def __init__(
        self, nodes: Mapping[str, Mapping[str, Any]], shapes: Mapping[str, OutputShape], info: DatasetInfo
    ) -> None:
        super().__init__()
        self.names = list(nodes)
        self.weights = [node.get("weight", 1.0) for node in nodes.values()]
        self.terms = nn.ModuleList(LOSSES.build(node, shapes, info) for node in nodes.values())

    def copy_shared_weights(self, earlier: "Objective") -> None:
        """Make each term use the tensors of the term with the same key and class in the `earlier` stage's objective."""
        earlier_terms = dict(zip(earlier.names, earlier.terms, strict=True))
        for name, term in zip(self.names, self.terms, strict=True):
            if type(earlier_terms.get(name)) is type(term):
                try:
                    term.load_state_dict(earlier_terms[name].state_dict(keep_vars=True), assign=True)
                except RuntimeError:
                    raise ReidError(
                        f"the loss term '{name}' changes shape between stages. Give it another key in one of them."
                    ) from None

    def forward(self, outputs: Outputs, batch: Batch, diagnostics: Diagnostics | None = None) -> list[Tensor]:
        """Return each term's weighted value. Call it outside autocast, because distances need float32.

        Args:
            outputs: The model's outputs.
            batch: The labels of their rows.
            diagnostics: Receives the terms' detached diagnostics, by "TERM/NAME".
        """
        outputs = {name: value.float() if value.is_floating_point() else value for name, value in outputs.items()}
        losses = []
        for name, weight, term in zip(self.names, self.weights, self.terms, strict=True):
            loss, term_diagnostics = _parse_result(name, term(outputs, batch))
            _require_scalar(loss, f"the loss term '{name}' must return")
            losses.append(weight * loss)
            if diagnostics is not None:
                diagnostics |= term_diagnostics
        return losses


def _parse_result(term_name: str, result: TermResult) -> tuple[Tensor, Diagnostics]:
    if isinstance(result, Tensor):
        return result, {}
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ReidError(
            f"the loss term '{term_name}' returned a {type(result).__name__}. Return a scalar tensor, or that and a "
            'dict of diagnostics, as in `return loss, {"accuracy": accuracy}`.'
        )
    loss, diagnostics = result
    for name, value in diagnostics.items():
        _require_scalar(value, f"the diagnostic '{name}' of the loss term '{term_name}' must be")
    return loss, {f"{term_name}/{name}": value.detach().float() for name, value in diagnostics.items()}


def _require_scalar(value: object, message_prefix: str) -> None:
    if not isinstance(value, Tensor) or value.ndim:
        actual = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ReidError(
            f"{message_prefix} a scalar tensor, got {actual}. Reduce it with .mean(), and do not call .item()."
        )
