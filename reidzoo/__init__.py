"""Re-identification: one model zoo, one trainer, one evaluator."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reidzoo.version import __version__ as __version__

# Each public name is imported on first use, so that `import reidzoo` does not load torch.
_MODULES = {
    "BoxmotAdapter": "reidzoo.inference.trackers",
    "Calibration": "reidzoo.zoo.calibration_file",
    "Callback": "reidzoo.training.callbacks.base",
    "CallbackState": "reidzoo.training.callbacks.state",
    "CrossModalSampler": "reidzoo.loading.batch_samplers",
    "DatasetInspection": "reidzoo.jobs.inspection",
    "EmbedResult": "reidzoo.jobs.embedding",
    "Extractor": "reidzoo.inference.extractor",
    "Gallery": "reidzoo.retrieval.gallery",
    "IdentitySampler": "reidzoo.loading.batch_samplers",
    "ImageDataset": "reidzoo.loading.image_dataset",
    "IndexResult": "reidzoo.jobs.indexing",
    "Junk": "reidzoo.core.junk",
    "KReciprocal": "reidzoo.evaluation.k_reciprocal",
    "KernelReranking": "reidzoo.evaluation.kernel",
    "Match": "reidzoo.retrieval.gallery",
    "Normalize": "reidzoo.loading.transforms",
    "QueryExpansion": "reidzoo.evaluation.query_expansion",
    "RandomCrop": "reidzoo.loading.transforms",
    "RandomErasing": "reidzoo.loading.transforms",
    "RandomFlip": "reidzoo.loading.transforms",
    "RandomGrayscale": "reidzoo.loading.transforms",
    "RandomZoom": "reidzoo.loading.transforms",
    "ReidError": "reidzoo.core.errors",
    "Reranker": "reidzoo.evaluation.reranking",
    "SearchResult": "reidzoo.jobs.search",
    "Threshold": "reidzoo.zoo.calibration_file",
    "benchmark": "reidzoo.jobs.sweeps.run",
    "build_dataset": "reidzoo.datasets.build",
    "build_model": "reidzoo.zoo.build",
    "calibrate": "reidzoo.jobs.calibration",
    "detect_keypoints": "reidzoo.inference.keypoints",
    "download_weights": "reidzoo.jobs.download",
    "embed_images": "reidzoo.jobs.embedding",
    "evaluate": "reidzoo.evaluation.arrays",
    "evaluate_distances": "reidzoo.evaluation.arrays",
    "evaluate_model": "reidzoo.jobs.evaluation",
    "export": "reidzoo.inference.onnx_export.exporter",
    "from_pretrained": "reidzoo.zoo.hub",
    "index_images": "reidzoo.jobs.indexing",
    "inspect_dataset": "reidzoo.jobs.inspection",
    "list_components": "reidzoo.jobs.listing",
    "list_models": "reidzoo.config.recipes",
    "load_plugins": "reidzoo.core.plugins",
    "push_to_hub": "reidzoo.zoo.hub",
    "report": "reidzoo.jobs.reporting",
    "save_pretrained": "reidzoo.zoo.hub",
    "search_gallery": "reidzoo.jobs.search",
    "train": "reidzoo.jobs.training",
}
__all__ = [
    "BoxmotAdapter",
    "Calibration",
    "Callback",
    "CallbackState",
    "CrossModalSampler",
    "DatasetInspection",
    "EmbedResult",
    "Extractor",
    "Gallery",
    "IdentitySampler",
    "ImageDataset",
    "IndexResult",
    "Junk",
    "KReciprocal",
    "KernelReranking",
    "Match",
    "Normalize",
    "QueryExpansion",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomZoom",
    "ReidError",
    "Reranker",
    "SearchResult",
    "Threshold",
    "benchmark",
    "build_dataset",
    "build_model",
    "calibrate",
    "detect_keypoints",
    "download_weights",
    "embed_images",
    "evaluate",
    "evaluate_distances",
    "evaluate_model",
    "export",
    "from_pretrained",
    "index_images",
    "inspect_dataset",
    "list_components",
    "list_models",
    "load_plugins",
    "push_to_hub",
    "report",
    "save_pretrained",
    "search_gallery",
    "train",
]

if TYPE_CHECKING:
    from reidzoo.config.recipes import list_models
    from reidzoo.core.errors import ReidError
    from reidzoo.core.junk import Junk
    from reidzoo.core.plugins import load_plugins
    from reidzoo.datasets.build import build_dataset
    from reidzoo.evaluation.arrays import evaluate, evaluate_distances
    from reidzoo.evaluation.k_reciprocal import KReciprocal
    from reidzoo.evaluation.kernel import KernelReranking
    from reidzoo.evaluation.query_expansion import QueryExpansion
    from reidzoo.evaluation.reranking import Reranker
    from reidzoo.inference.extractor import Extractor
    from reidzoo.inference.keypoints import detect_keypoints
    from reidzoo.inference.onnx_export.exporter import export
    from reidzoo.inference.trackers import BoxmotAdapter
    from reidzoo.jobs.calibration import calibrate
    from reidzoo.jobs.download import download_weights
    from reidzoo.jobs.embedding import EmbedResult, embed_images
    from reidzoo.jobs.evaluation import evaluate_model
    from reidzoo.jobs.indexing import IndexResult, index_images
    from reidzoo.jobs.inspection import DatasetInspection, inspect_dataset
    from reidzoo.jobs.listing import list_components
    from reidzoo.jobs.reporting import report
    from reidzoo.jobs.search import SearchResult, search_gallery
    from reidzoo.jobs.sweeps.run import benchmark
    from reidzoo.jobs.training import train
    from reidzoo.loading.batch_samplers import CrossModalSampler, IdentitySampler
    from reidzoo.loading.image_dataset import ImageDataset
    from reidzoo.loading.transforms import Normalize, RandomCrop, RandomErasing, RandomFlip, RandomGrayscale, RandomZoom
    from reidzoo.retrieval.gallery import Gallery, Match
    from reidzoo.training.callbacks.base import Callback
    from reidzoo.training.callbacks.state import CallbackState
    from reidzoo.zoo.build import build_model
    from reidzoo.zoo.calibration_file import Calibration, Threshold
    from reidzoo.zoo.hub import from_pretrained, push_to_hub, save_pretrained


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'reidzoo' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
