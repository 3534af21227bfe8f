"""`ImageDataset`, a torch dataset over the images of a sample table, for training loops outside the library."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from reidzoo.core.batch import Interpolation
from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.core.model import ReidModel
from reidzoo.core.resizing import Resizing
from reidzoo.core.samples import IMAGE_MODALITIES, DatasetInfo, SampleTable
from reidzoo.loading.decode import read_image


class ImageDataset(Dataset[dict[str, Any]]):
    """Reads and resizes a table's images. Caption rows are skipped.

    Each item is a dict:

    - `image`: RGB uint8, `[3, height, width]`. Pass it to a reidzoo model as it is: the model normalizes it with its
      own mean and std. For any other network, end `transform` with `Normalize`.
    - `identity`: from 0 to `identity_count - 1`. The numbering is this object's own, so queries and their gallery
      must come from one `ImageDataset`.
    - `camera`: the index among the cameras of the dataset's training split (or of `model`), or -1 for any other.
    - `modality`: 0 for visible, 1 for infrared.

    Args:
        table: The samples, such as `build_dataset("demo").train`.
        image_size: `(height, width)`. It defaults to that of `model`.
        transform: A function from the uint8 image tensor to the item's `image`, such as `RandomFlip()`.
        interpolation: "bilinear", "bicubic" or "lanczos". It defaults to that of `model`, else to "bilinear".
        model: The model that the items are for. Pass it if its weights were trained on another dataset, whose
            camera indices differ.

    Attributes:
        identity_labels: Each item's `identity`, for a sampler.
        identity_count: The number of identities, which is a classifier's `class_count`.
        camera_labels: Each item's `camera`.
        modality_labels: Each item's `modality`.
        paths: Each item's file.

    Example:
        ```python
        dataset = ImageDataset(build_dataset("demo").train, image_size=(128, 64), transform=RandomFlip())
        for batch in DataLoader(dataset, batch_size=64):
            features = model(batch["image"], camera=batch["camera"])["embedding"]
        ```
    """

    def __init__(
        self,
        table: SampleTable,
        image_size: tuple[int, int] | None = None,
        transform: Callable[[Tensor], Any] | None = None,
        *,
        interpolation: Interpolation | None = None,
        model: ReidModel | None = None,
    ) -> None:
        if not isinstance(table, SampleTable):
            raise ReidError(f"table must be a split such as build_dataset(NAME).train, got {type(table).__name__}.")
        table = table.take(table.find_rows(*IMAGE_MODALITIES))
        self.resizing, self.transform = _resolve_resizing(image_size, interpolation, model), transform
        self.paths, self.modality_labels = table.source.astype(str), table.modality
        identities, self.identity_labels = np.unique(table.identity, return_inverse=True)
        self.identity_count = len(identities)

        names, indices = table.index_cameras()
        info = model.trained_on if model else DatasetInfo(table.dataset_name, cameras=table.training_cameras or names)
        self.camera_labels = (
            np.array(info.find_camera_indices(table.dataset_name, names))[indices] if names else indices
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if np.ndim(index):
            raise ReidError("ImageDataset takes one index, got a batch. Use DataLoader(batch_sampler=sampler).")
        image = torch.tensor(read_image(str(self.paths[index]), self.resizing)).permute(2, 0, 1)
        return {
            "image": image if self.transform is None else self.transform(image),
            "identity": int(self.identity_labels[index]),
            "camera": int(self.camera_labels[index]),
            "modality": int(self.modality_labels[index]),
        }


def _resolve_resizing(size: tuple[int, int] | None, interpolation: str | None, model: ReidModel | None) -> Resizing:
    if model is not None:
        size, interpolation = size or model.preprocessing.size, interpolation or model.preprocessing.interpolation
    if not isinstance(size, tuple | list) or len(size) != 2 or min(size) < 1:
        raise ReidError(f"image_size must be (height, width), such as model.preprocessing.size, got {size!r}.")
    if interpolation not in (None, *get_args(Interpolation)):
        raise make_unknown_name_error("interpolation", interpolation, get_args(Interpolation))
    return Resizing((size[0], size[1]), interpolation or "bilinear")
