"""Every setting of a run, with its type, default, description and `Effect`.

A `Node` is a mapping `{name: ..., option: ...}` that selects a registered component, which declares the options.
"""

from typing import Annotated, Any, Literal, Self

from omegaconf import OmegaConf
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from reidzoo.core.errors import make_unknown_name_error
from reidzoo.core.options import Effect, Fraction, Options
from reidzoo.core.plugins import PLUGINS_IN_FILE


def _convert_names_to_nodes(nodes: Any) -> Any:
    nodes = [nodes] if isinstance(nodes, str | dict) else nodes
    return [{"name": node} if isinstance(node, str) else node for node in nodes] if isinstance(nodes, list) else nodes


Node = dict[str, Any]
NodeList = Annotated[list[Node] | None, BeforeValidator(_convert_names_to_nodes)]  # from one or more names or nodes
LoggerName = Literal["tensorboard", "wandb", "mlflow"]
FUSED_OPTIMIZERS = ("sgd", "adam", "amsgrad", "adamw")  # torch's; every other name is timm's
DEFAULT_MOMENTUM = 0.9


class OptimizerOptions(Options):
    """The settings under `optimizer`, or under `stages.NAME.optimizer` for one stage."""

    name: str = "adam"
    """The algorithm: `sgd`, `adam`, `amsgrad`, `adamw` or one of timm's. Changing it resets the other settings."""
    lr: PositiveFloat = 3.5e-4
    """The base learning rate, which the schedule multiplies."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay: an L2 penalty for `sgd`, `adam` and `amsgrad`, and decoupled for `adamw`."""
    decay_vectors: bool = True
    """Whether weight decay also applies to biases and normalization scales."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = DEFAULT_MOMENTUM
    """SGD's momentum, Adam's first beta, or the `momentum` of a timm optimizer that has one."""
    nesterov: bool = False
    """Whether SGD uses Nesterov momentum."""
    options: dict[str, bool | int | float | str | tuple[float | None, ...] | None] = Field(default_factory=dict)
    """Further arguments of the optimizer's class, such as `betas` and `eps`."""
    clip: PositiveFloat | None = None
    """The maximum absolute value of each gradient element. By default gradients are not clipped."""
    clip_norm: PositiveFloat | None = None
    """The maximum L2 norm of all gradients together, applied after `clip`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The factor on the learning rate for each layer of the backbone, compounded from its output to its input."""
    bias_lr_factor: PositiveFloat = 1.0
    """The factor on the learning rate of biases."""
    lr_factors: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Factors on the learning rate, by the name of a submodule of the model, or `losses` for the loss terms."""
    keep_state: bool = False
    """Whether to continue from the previous stage's optimizer state, if that stage has the same algorithm."""

    @field_validator("name")
    @classmethod
    def _require_known_name(cls, name: str) -> str:
        if name not in FUSED_OPTIMIZERS:
            from timm.optim import list_optimizers  # the import takes seconds

            if name.startswith("lookahead_"):
                raise ValueError(f"Lookahead is not supported. Use optimizer={name.removeprefix('lookahead_')}.")
            if name not in (names := list_optimizers()):
                raise make_unknown_name_error("optimizer", name, {*FUSED_OPTIMIZERS, *map(str, names)})
        return name

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.nesterov and not (self.name == "sgd" and self.momentum):
            raise ValueError("nesterov needs name=sgd and a momentum above 0. For timm's, use options.nesterov.")
        if self.name in FUSED_OPTIMIZERS and set(self.options) - set(() if self.name == "sgd" else ("betas", "eps")):
            raise ValueError("sgd takes no options, and adam, amsgrad and adamw take options.betas and options.eps.")
        if self.name in FUSED_OPTIMIZERS and "betas" in self.options and self.momentum != DEFAULT_MOMENTUM:
            raise ValueError("momentum and options.betas both set the first beta. Keep one.")
        return self

    def has_same_algorithm(self, other: Self) -> bool:
        """Return whether an optimizer with these options can continue from the state of one with `other`."""
        if self.name in FUSED_OPTIMIZERS:
            return self.name == other.name
        return (self.name, self.options, bool(self.momentum)) == (other.name, other.options, bool(other.momentum))


class ScheduleOptions(Options):
    """The settings under `schedule`: the factor on the learning rate over time.

    Times are in the stage's own epochs, before `train.epochs` scales them.
    """

    name: Literal["constant", "step", "cosine"] = "constant"
    """The shape of the schedule. Changing it resets the other settings to their defaults."""
    warmup: NonNegativeFloat = 0
    """The number of epochs over which the factor rises linearly."""
    warmup_from: Fraction = 0.01
    """The factor at the start of the warm-up."""
    milestones: tuple[PositiveFloat, ...] = ()
    """For `step`: the epochs at which the factor is multiplied by `gamma`."""
    gamma: PositiveFloat | tuple[PositiveFloat, ...] = 0.1
    """For `step`: one multiplier for all milestones, or one per milestone."""
    floor: Fraction = 0.0
    """For `cosine`: the factor at the end of the stage."""
    every: Literal["epoch", "step"] = "epoch"
    """How often the learning rate is updated."""
    first_epoch: NonNegativeInt = 0
    """The number of the first epoch. Some papers' code counts from 1."""
    shared_minimum: bool = False
    """Whether `warmup_from` and `floor` are fractions of `optimizer.lr`, instead of each parameter group's own rate."""

    @model_validator(mode="after")
    def _validate_milestones(self) -> Self:
        if bool(self.milestones) != (self.name == "step"):
            raise ValueError("name=step and milestones go together, as in schedule=step schedule.milestones=[40,70].")
        if isinstance(self.gamma, tuple) and len(self.gamma) != len(self.milestones):
            raise ValueError(
                f"gamma has {len(self.gamma)} values for {len(self.milestones)} milestones. "
                "Give one value, or one per milestone."
            )
        return self


class Stage(Options):
    """The settings under `stages.NAME`: one phase of training, with its own optimizer and schedule."""

    epochs: PositiveInt
    """The number of epochs, before `train.epochs` scales it."""
    freeze: tuple[str, ...] = ()
    """The names of the model's submodules that are not trained in this stage."""
    freeze_statistics: bool = False
    """Whether batch normalization uses its running statistics without updating them."""
    only_if_pretrained: bool = False
    """Whether to skip this stage when the model starts from random weights."""
    sampler: Node = Field(default={"name": "identity"})
    """The batch sampler and its options. `reidzoo list samplers` shows the names."""
    optimizer: OptimizerOptions = OptimizerOptions()
    """The optimizer."""
    schedule: ScheduleOptions = ScheduleOptions()
    """The learning rate schedule."""
    losses: dict[str, Node] = Field(default_factory=dict)
    """The loss terms, under keys of your choice. `reidzoo list losses` shows the names."""


class TrainOptions(Options):
    """The settings under `train`."""

    epochs: Annotated[PositiveInt | None, Effect.RESUMABLE] = None
    """The number of epochs of the whole run. Stages and schedules scale to fit. By default, the sum of the stages'."""
    max_steps: Annotated[PositiveInt | None, Effect.RESUMABLE] = None
    """The maximum number of steps in each stage. The schedule does not shrink to fit."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """The number of rows in a batch, over all modalities and processes."""
    cache_gb: Annotated[NonNegativeFloat, Effect.LOCAL] = 4.0
    """The gigabytes of decoded training images to keep in memory. The rest are decoded on each use."""
    checkpoint_every: Annotated[PositiveInt | None, Effect.EXECUTION] = None
    """The epochs between checkpoints. By default 1, but a GPU skips those that would take over 2.5% of its time."""
    checkpoint_minutes: Annotated[PositiveFloat, Effect.EXECUTION] = 15
    """The maximum number of minutes between checkpoints, even within an epoch."""
    keep_optimizer_state: Annotated[bool, Effect.EXECUTION] = True
    """Whether a finished run keeps its optimizer state, without which it cannot be extended. False in a sweep."""
    compile: Annotated[bool | Literal["auto"], Effect.EXECUTION] = False
    """Whether to use `torch.compile` on one GPU. `auto` decides by the length of the run."""
    cuda_graph: Annotated[bool | Literal["auto"], Effect.EXECUTION] = False
    """Whether to replay each step as a CUDA graph on one GPU. `auto` does where every component supports it."""
    activation_checkpointing: Annotated[bool, Effect.EXECUTION] = False
    """Whether to recompute each block's activations in the backward pass, which saves memory and takes longer."""
    deterministic: Annotated[bool, Effect.RESUMABLE] = False
    """Whether to allow only deterministic algorithms, so that a run on a GPU can be repeated exactly."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay per step of a moving average of the weights, which is then evaluated and saved as the model."""
    evaluate_every: Annotated[NonNegativeInt, Effect.EXECUTION] = 0
    """The epochs between validations; 0 is every epoch. Without `validation`, the epochs between test scores in the
    log; 0 is never."""
    validation: PositiveInt | None = None
    """The number of training identities to hold out. The run keeps the epoch with the best mAP on them."""
    datasets: NodeList = None
    """The datasets to train on, as names or nodes. `dataset` is then used only for the test."""
    loggers: Annotated[list[LoggerName], Effect.EXECUTION] = Field(default=["tensorboard"])
    """The experiment trackers that receive the losses and metrics: one name, or a list."""

    @field_validator("loggers", mode="before")
    @classmethod
    def _wrap_logger_name(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    def get_effect(self, name: str) -> Effect | None:
        """With validation, `evaluate_every` decides which epochs can be selected."""
        return Effect.RESUMABLE if name == "evaluate_every" and self.validation else super().get_effect(name)


class TestOptions(Options):
    """The settings under `test`."""

    metric: Annotated[Literal["cosine", "euclidean", "dot"], Effect.SCORING] = "cosine"
    """How embeddings are compared. A model with its own scorer ignores it."""
    flip: Annotated[bool, Effect.SCORING] = False
    """Whether to average each embedding with that of the horizontally flipped image."""
    ap: Annotated[Literal["plain", "trapezoid"], Effect.PROTOCOL] = "plain"
    """How average precision is computed: the mean of the precisions at the matches, or the trapezoidal rule."""
    unmatched: Annotated[Literal["skip", "count_as_zero"], Effect.PROTOCOL] = "skip"
    """How a query with no match in the gallery is counted."""
    batch_size: Annotated[PositiveInt | None, Effect.EXECUTION] = None
    """The number of rows to encode at once. By default it depends on the device."""
    datasets: Annotated[NodeList, Effect.PROTOCOL] = None
    """Further datasets to evaluate on, besides `dataset`, as names or nodes."""


class Config(Options):
    """The validated settings of one training or evaluation run, as its `config.yaml` stores them."""

    model: Node
    """The model and its options. `model=NAME` also selects the recipe, and NAME may be a recipe file."""
    dataset: Node = Field(default_factory=dict)
    """The dataset and its options. `reidzoo list datasets` shows the names."""
    preset: str = "paper"
    """The variant of the recipe: `paper`, or `small` for the same method with a small backbone and image size."""
    weights: str | None = None
    """The run directory, checkpoint file or `hf:owner/name` to start from or to evaluate."""
    output: Annotated[str | None, Effect.LOCAL] = None
    """The run directory. By default, a new one under `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initialization, the sampler and the augmentations."""
    device: Annotated[str, Effect.EXECUTION] = "auto"
    """A torch device, such as `cpu` or `cuda:1`. `auto` selects CUDA if it is available."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Effect.RESUMABLE] = "auto"
    """The precision of the forward pass. `auto` selects the fastest that the device supports."""
    rerank: Annotated[Node, Effect.PROTOCOL] = Field(default={"name": "none"})
    """The re-ranking method and its options. Its scores are reported beside those without re-ranking."""
    pictures: Annotated[bool, Effect.EXECUTION] = False
    """Whether to draw the main protocol's CMC curve, distances, ranked lists and activation maps into `pictures/`."""
    train: TrainOptions = TrainOptions()
    """The settings of the training loop."""
    test: TestOptions = TestOptions()
    """The settings of the evaluation."""
    augment: dict[str, Node] = Field(default_factory=dict)
    """The options of each augmentation, by its name. They are applied in this order."""
    stages: dict[str, Stage] = Field(default_factory=dict)
    """The training stages, by a name of your choice. They run in this order."""

    @model_validator(mode="before")
    @classmethod
    def _reject_plugins(cls, values: Any) -> Any:
        if isinstance(values, dict) and "plugins" in values:
            raise ValueError(PLUGINS_IN_FILE)
        return values

    def to_yaml(self) -> str:
        """Return every setting as YAML, which can be read back as a recipe."""
        return OmegaConf.to_yaml(self.model_dump(mode="json"))
