"""The base classes of text-to-image models: `TextModel` has the vocabulary, and `PairModel` scores pairs in blocks."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from reidzoo.core.batch import Batch, Outputs
from reidzoo.core.errors import ReidError
from reidzoo.core.model import Attention, ModelOptions, ReidModel
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.core.text import parse_caption, split_words

log = logging.getLogger(__name__)

PADDING, UNKNOWN_WORD = 0, 1  # token ids


class TextOptions(ModelOptions):
    """The options of a `TextModel`.

    Attributes:
        max_words: Longer captions are truncated to this many words.
        min_count: Training words that occur less often are unknown.
        word_width: The dimension of the word embedding.
        word_vectors: A word2vec or GloVe text file, with a word and its vector on each line, to initialize it from.
        word_lr_factor: The factor on its learning rate.
    """

    pretrained_file_options = ("pretrained", "word_vectors")

    max_words: Annotated[int, Field(ge=1, le=512)] = 56
    min_count: PositiveInt = 1
    word_width: PositiveInt = 300
    word_vectors: str | None = None
    word_lr_factor: PositiveFloat = 1.0


class TextModel(ReidModel):
    """A model of images and captions, with a vocabulary built from the training captions.

    A subclass implements `encode_images`, `encode_captions` and `compare`.

    Args:
        options: The model's options.
        trained_on: The training set's description, with its word counts.
        backbone: The timm image network.

    Attributes:
        vocabulary: Each word's token id.
        words: The word embedding.

    Example:
        ```python
        caption_outputs, image_outputs = model(["a man in a red coat"]), model(images)
        ```
    """

    modalities = frozenset({Modality.VISIBLE, Modality.TEXT})
    options: TextOptions

    def __init__(self, options: TextOptions, trained_on: DatasetInfo, backbone: Any) -> None:
        super().__init__(options, trained_on, backbone.pretrained_cfg)
        self.backbone = backbone
        self.lr_factors = {"words": options.word_lr_factor}
        self._build_vocabulary()
        if options.word_vectors:
            self._load_word_vectors(Path(options.word_vectors).expanduser())

    def forward(
        self,
        batch: Batch | Tensor | Sequence[str],
        modality: str | Sequence[str] | Tensor = "visible",
        camera: int | Sequence[int] | Tensor | None = None,
    ) -> Outputs:
        """Encode one caption or a sequence of them, or else images as `ReidModel.forward` does."""
        if isinstance(batch, Sequence):
            captions = [batch] if isinstance(batch, str) else batch
            return self.encode(Batch.from_captions(self.tokenize(captions), self.words.weight.device))
        return super().forward(batch, modality, camera)

    def encode(self, batch: Batch) -> Outputs:
        """Return the outputs of the batch's images, or of its captions, or of `compare` if it has both."""
        images = self.encode_images(batch) if len(batch.images) else {}
        captions = {} if batch.tokens is None else self.encode_captions(batch.tokens)
        return self.compare(images, captions, batch) if images and captions else images or captions

    def encode_images(self, batch: Batch) -> Outputs:
        """Return named tensors with one entry for each of `batch.images`."""
        raise NotImplementedError

    def encode_captions(self, tokens: Tensor) -> Outputs:
        """Return named tensors with one entry for each caption in `tokens`, which may be on the CPU."""
        raise NotImplementedError

    def tokenize(self, captions: Sequence[str]) -> Tensor:
        """Convert `captions` to token ids, `[caption_count, max_words]`."""
        return torch.tensor([self.convert_words_to_ids(parse_caption(caption)) for caption in captions])

    def convert_words_to_ids(self, words: Sequence[str]) -> list[int]:
        """Return the token ids of `words`, truncated or padded to `max_words`."""
        token_ids = [self.vocabulary.get(word, UNKNOWN_WORD) for word in words[: self.options.max_words]]
        return token_ids + [PADDING] * (self.options.max_words - len(token_ids))

    def has_word(self, word: str) -> bool:
        return word in self.vocabulary

    def check_captions(self, captions: Iterable[str]) -> None:
        """Warn if over 10% of the words of `captions` are not in the vocabulary."""
        is_known = [word in self.vocabulary for caption in captions for word in split_words(caption)]
        if (unknown_count := is_known.count(False)) > len(is_known) / 10:
            percentage = 100 * unknown_count / len(is_known)
            log.warning("%.0f%% of the test captions' words are not in the model's vocabulary.", percentage)

    def adapt_to_dataset(self, dataset: DatasetInfo) -> None:
        """Build the vocabulary of `dataset`, and keep the embeddings of the words that both vocabularies have."""
        old_vocabulary, old_weight = self.vocabulary, self.words.weight.detach()
        super().adapt_to_dataset(dataset)
        self._build_vocabulary()
        common_words = [word for word in self.vocabulary if word in old_vocabulary]
        new_rows, old_rows = (
            [UNKNOWN_WORD, *(vocabulary[word] for word in common_words)]
            for vocabulary in (self.vocabulary, old_vocabulary)
        )
        self.words.to(old_weight.device).weight.data[new_rows] = old_weight[old_rows]

    def _build_vocabulary(self) -> None:
        words = (word for word, count in self.trained_on.words if count >= self.options.min_count)
        self.vocabulary = {word: token_id for token_id, word in enumerate(words, start=UNKNOWN_WORD + 1)}
        self.words = nn.Embedding(UNKNOWN_WORD + 1 + len(self.vocabulary), self.options.word_width, PADDING)
        self.words.weight.data[UNKNOWN_WORD] = 0  # it may never occur in training

    def _load_word_vectors(self, file: Path) -> None:
        vectors = {}
        try:
            with file.open(encoding="utf-8-sig") as lines:
                for spelling, *fields in filter(None, (line.split(maxsplit=2) for line in lines)):
                    word = "".join(split_words(spelling)) if spelling.isalnum() else ""
                    # "brown" takes precedence over "Brown". word2vec's header line has only two fields.
                    if word in self.vocabulary and len(fields) == 2 and (spelling == word or word not in vectors):
                        vectors[word] = [float(value) for value in " ".join(fields).split()]
            if not (values := torch.tensor(list(vectors.values()))).isfinite().all():
                raise ValueError("some are not finite")
        except (OSError, ValueError) as error:
            raise ReidError(
                f"{file} is not a text file of word vectors ({error}). Convert a binary file to text first."
            ) from None
        if self.vocabulary and not vectors:
            raise ReidError(f"{file} has none of the training words. Check model.word_vectors.")
        if vectors:
            if (dim := values.shape[1]) != self.options.word_width:
                raise ReidError(f"{file} has vectors of {dim} dimensions. Set model.word_width={dim}.")
            self.words.weight.data *= values.square().mean().sqrt()  # gives words without a vector the same scale
            self.words.weight.data[[self.vocabulary[word] for word in vectors]] = values
        log.info("%s of %s words start from %s.", len(vectors), len(self.vocabulary), file.name)


class PairModel(TextModel):
    """A text model whose score is a function of a caption and an image together, so it has no embedding.

    A subclass also implements `pair_scores`, and its caption outputs include `length`, `[caption_count]`, which is
    proportional to each caption's computation.

    Attributes:
        block: The number of `(captions, images)` that `pair_scores` receives at once on a CPU.

    Example:
        ```python
        scores = model.scorer(model(["a man in a red coat"]), model(images))  # [1, image_count]
        ```
    """

    block: tuple[int, int]

    def scorer(self, queries: Outputs, gallery: Outputs) -> Tensor:
        """Return float32 scores, `[queries, gallery]`. One argument is captions' outputs and the other is images'."""
        if "length" not in queries:
            return self.scorer(gallery, queries).T
        lengths, image_count = queries["length"], len(next(iter(gallery.values())))
        row_count, column_count = (size * (8 if lengths.is_cuda else 1) for size in self.block)
        scores = lengths.new_empty(len(lengths), image_count, dtype=torch.float32)
        for rows in lengths.argsort().split(row_count):  # grouping similar lengths minimizes padding
            captions = {name: value[rows] for name, value in queries.items()}
            for start in range(0, image_count, column_count):
                images = {name: value[start : start + column_count] for name, value in gallery.items()}
                scores[rows, start : start + column_count] = self.pair_scores(captions, images)
        return scores

    def pair_scores(self, captions: Outputs, images: Outputs) -> Tensor:
        """Return the float32 scores of one block, `[captions, images]`."""
        raise NotImplementedError

    def compute_attention(self, caption: str, batch: Batch) -> Attention:
        """Describe what the model attends to, in eval mode, for a `batch` of one image. The default has no weights."""
        return Attention(split_words(caption)[: self.options.max_words])
