"""The authors' training scripts, run unmodified from their checkouts with a callback in place of the data loader."""

import os
import random
import runpy
import sys
import warnings
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.data import DataLoader, SequentialSampler

from reidzoo import build_dataset
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, SampleTable
from reidzoo.datasets.build import relabel_training_identities
from reidzoo.models.backbones import timm_backbone
from reidzoo.zoo.importers.infrared import import_two_stems
from reidzoo.zoo.importers.renaming import rename_keys
from reidzoo.zoo.importers.torchreid import import_osnet
from reidzoo.zoo.importers.transreid import import_transreid

from .environment import import_checkout, require_directory, use_float64_cpu

NEVER = 10_000  # as an interval in epochs
INFRARED_CAMERAS = (3, 6)
INFRARED_IDENTITY_COUNT = 100  # the authors' sampler takes quadratic time


def build_market_dataset():
    return build_dataset("market1501", require_directory("MARKET1501"))


def build_infrared_dataset():
    """Market-1501 identities that were captured both by `INFRARED_CAMERAS` and by others, with modality labels."""
    market = build_market_dataset()
    is_infrared = np.isin(market.train.camera, INFRARED_CAMERAS)
    groups = [rows for rows in market.train.group_rows_by_identity() if 0 < is_infrared[rows].sum() < len(rows)]
    modality = np.where(is_infrared, Modality.INFRARED, Modality.VISIBLE)
    table = SampleTable(market.train.source, market.train.identity, market.train.camera, modality)
    train = table.take(np.concatenate(groups[:INFRARED_IDENTITY_COUNT]))
    return relabel_training_identities(Dataset("sysu", train, market.test, market.protocols))


def load_imagenet_state(backbone):
    return timm_backbone(backbone, pretrained=True).double().state_dict()


def save_imagenet_state(backbone):
    torch.save(load_imagenet_state(backbone), path := "imagenet.pth")
    return path


def configure_bot(checkout, patch, image_size):
    # It calls scheduler.step() before each epoch, the order for torch < 1.1, whose constructor left last_epoch at -1.
    scheduler_class = import_module("solver").WarmupMultiStepLR
    initialize = scheduler_class.__init__

    def initialize_as_in_torch_1_0(scheduler, *arguments):
        initialize(scheduler, *arguments)
        scheduler.last_epoch = -1

    patch.setattr(scheduler_class, "__init__", initialize_as_in_torch_1_0)
    return [
        *("tools/train.py", "--config_file", checkout / "configs/softmax_triplet_with_center.yml"),
        *("MODEL.PRETRAIN_PATH", save_imagenet_state("resnet50.tv_in1k"), "DATASETS.ROOT_DIR", ".", "OUTPUT_DIR", "."),
        *("SOLVER.EVAL_PERIOD", NEVER, "SOLVER.CHECKPOINT_PERIOD", NEVER),
    ]


def convert_bot_state(state):
    rules = [(r"^base\.", "backbone."), (r"^bottleneck\.", "neck.")]
    return rename_keys(state, rules, drop="classifier|centers") | {"center.centres": state["centers"][None]}


def configure_osnet(checkout, patch, image_size):
    patch.syspath_prepend(checkout / "scripts")
    patch.setitem(sys.modules, "gdown", mock.Mock())  # only its downloads use it
    torchreid = import_module("torchreid")
    patch.setattr(torchreid.utils, "collect_env_info", str)
    patch.setattr(torchreid.utils, "Logger", lambda path: sys.stdout)
    for method in ("test", "save_model"):
        patch.setattr(torchreid.engine.Engine, method, mock.Mock())
    config_file = checkout / "configs/im_osnet_x1_0_softmax_256x128_amsgrad.yaml"
    # Batch normalization cancels this bias, so its gradient is rounding error, which AMSGrad amplifies if it is 0.
    torch.save({"fc.0.bias": torch.full((512,), 0.1, dtype=torch.float64)}, "bias.pth")
    return [
        *("scripts/main.py", "--config-file", config_file, "--root", "."),
        *("model.pretrained", False, "model.load_weights", "bias.pth"),
    ]


def convert_osnet_state(state):
    return {**import_osnet(state).state, "id.bias": state["classifier.bias"]}


def configure_transreid(checkout, patch, image_size):
    imagenet_file = save_imagenet_state("vit_base_patch16_224.orig_in21k_ft_in1k")
    return [
        *("train.py", "--config_file", checkout / "configs/Market/vit_transreid_stride.yml"),
        *("MODEL.PRETRAIN_PATH", imagenet_file, "DATASETS.ROOT_DIR", ".", "OUTPUT_DIR", "."),
        *("SOLVER.EVAL_PERIOD", NEVER, "SOLVER.CHECKPOINT_PERIOD", NEVER, "MODEL.DROP_PATH", 0.0),
        *(("INPUT.SIZE_TRAIN", list(image_size)) if image_size else ()),
    ]


def configure_infrared(checkout, patch, image_size):
    """AGW's and DEEN's scripts, with `build_infrared_dataset` in place of SYSU-MM01."""
    table = build_infrared_dataset().train
    visible, infrared = (table.identity[table.find_rows(modality)] for modality in IMAGE_MODALITIES)

    def build_train_set(data_directory, transform):
        return mock.Mock(train_color_label=visible, train_thermal_label=infrared, transform=transform)

    imagenet_state = load_imagenet_state("resnet50.tv_in1k")
    patch.setattr("torch.utils.model_zoo.load_url", lambda url: imagenet_state)
    patch.setitem(sys.modules, "tensorboardX", mock.Mock())
    patch.setattr("data_loader.SYSUData", build_train_set)
    for split in ("query", "gallery"):
        patch.setattr(f"data_manager.process_{split}_sysu", mock.Mock(return_value=([], [], [])))
    patch.setattr("eval_metrics.eval_sysu", mock.Mock(return_value=(np.ones(20), 1, 1)))
    patch.setattr("utils.Logger", lambda path: sys.stdout)
    patch.setattr(torch, "save", mock.Mock())
    return ["train.py", "--dataset", "sysu"]


@dataclass(frozen=True)
class Reference:
    variable: str  # the environment variable that names the checkout
    configure: Callable  # applies patches, and returns the script's command line
    module_classes: tuple[str, ...]  # the model's class, and that of any loss with parameters
    convert_state: Callable  # to our tensor names, except for the classifier's weight
    convert_batch: Callable  # from a `Batch` to an item of the authors' data loader
    build_dataset: Callable = build_market_dataset
    packages: tuple[str, ...] = ()


def define_infrared_reference(variable):
    return Reference(
        variable,
        configure_infrared,
        ("embed_net",),
        lambda state: import_two_stems(state).state,
        lambda batch: (*batch.images.chunk(2), *batch.identity.chunk(2)),
        build_infrared_dataset,
    )


REFERENCES = {
    "bot": Reference(
        "BOT_CODE",
        configure_bot,
        ("Baseline", "CenterLoss"),
        convert_bot_state,
        lambda batch: (batch.images, batch.identity),
        packages=("yacs", "ignite"),
    ),
    "osnet_x1_0": Reference(
        "TORCHREID_CODE",
        configure_osnet,
        ("OSNet",),
        convert_osnet_state,
        lambda batch: {"img": batch.images, "pid": batch.identity},
        packages=("yacs", "cv2", "six"),
    ),
    "transreid": Reference(
        "TRANSREID_CODE",
        configure_transreid,
        ("build_transformer_local",),
        lambda state: import_transreid(state).state,
        lambda batch: (batch.images, batch.identity, batch.camera, torch.zeros_like(batch.camera)),
        packages=("yacs",),
    ),
    "agw": define_infrared_reference("AGW_CODE"),
    "deen": define_infrared_reference("DEEN_CODE"),
}


@dataclass
class ReferenceRun:
    """The objects that an authors' script has created so far, and the loss of each backward pass."""

    reference: Reference
    modules: dict = field(default_factory=dict)
    optimizers: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    loader: DataLoader | None = None

    def get_tensors(self):
        states = (module.state_dict(keep_vars=True) for module in self.modules.values())
        return {name: tensor for state in states for name, tensor in state.items()}

    def convert_state(self, state):
        classifiers = [tensor for name, tensor in state.items() if name.startswith("classifier") and tensor.ndim == 2]
        return {**self.reference.convert_state(state), "id.weight": torch.stack(classifiers)}

    def record_module(self, module, name, child):
        if type(module).__name__ in self.reference.module_classes:
            self.modules[type(module).__name__] = module


def run_reference(name, get_epoch_batches, image_size=None):
    """Run the authors' script. `get_epoch_batches(run)` supplies the training batches of each epoch."""
    run, market = ReferenceRun(reference := REFERENCES[name]), require_directory("MARKET1501")
    initialize_optimizer, backward = torch.optim.Optimizer.__init__, torch.Tensor.backward

    def record_optimizer(optimizer, *arguments):
        initialize_optimizer(optimizer, *arguments)
        run.optimizers.append(optimizer)

    def record_loss(loss, **keywords):
        if not keywords:  # a TorchFunctionMode calls it a second time, with its defaults as keywords
            run.losses.append(loss.item())
        backward(loss, **keywords)

    def iterate_loader(loader):
        if isinstance(loader.sampler, SequentialSampler):  # the test set
            return iter(())
        run.loader = loader
        return map(reference.convert_batch, get_epoch_batches(run))

    with (
        import_checkout(reference.variable) as checkout,
        TemporaryDirectory() as directory,
        chdir(directory),
        mock.patch.dict(os.environ),
        warnings.catch_warnings(action="ignore"),
        pytest.MonkeyPatch.context() as patch,
        register_module_module_registration_hook(run.record_module),
        register_module_parameter_registration_hook(run.record_module),
    ):
        for package in reference.packages:
            pytest.importorskip(package)
        Path("market1501").symlink_to(market)
        script, *arguments = reference.configure(checkout, patch, image_size)
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        patch.setattr(torch.optim.Optimizer, "__init__", record_optimizer)
        patch.setattr(torch.Tensor, "backward", record_loss)
        patch.setattr(DataLoader, "__iter__", iterate_loader)
        for function in ("is_available", "device_count", "synchronize"):
            patch.setattr(torch.cuda, function, lambda: 0)
        torch.manual_seed(0)
        random.seed(0)
        with use_float64_cpu():
            runpy.run_path(str(checkout / script), run_name="__main__")
    return run
