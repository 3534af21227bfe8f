"""The peers' training on files in Market-1501's layout: each one's own loader, network, losses and optimizer.

torchreid and fast-reid are on PYTHONPATH, and TRANSREID_CODE and DEEN_CODE name those checkouts. On a GPU, mixed
precision is on. Only what they need to start on today's libraries, or on a CPU, is patched in.
"""

import collections.abc
import contextlib
import io
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

from harness import SETTLING_STEPS, StepClock, StopBenchmark

# Our models that are a network of torchreid's, fast-reid's and boxmot's, but for one linear layer.
BACKBONES = {"bot": "resnet50", "resnet50_lml": "resnet50", "osnet_lml": "osnet_x1_0"}
BACKBONES |= {name: name for name in ("osnet_x1_0", "osnet_x0_75", "osnet_x0_5", "osnet_x0_25")}


class Job(NamedTuple):
    market: str
    settings: dict[str, Any]  # reidzoo's, for the same training
    batch_size: int
    steps: int
    workers: int = 0
    device: str = "cpu"
    seconds: float | None = None


def list_training_peers(model: str) -> list[str]:
    """Return the peers that train the same network. "plain" is the reference loop, for models with no peer."""
    if model in BACKBONES:
        return ["torchreid", "fastreid"]
    return [{"vit": "transreid", "transreid": "transreid", "deen": "deen"}.get(model, "plain")]


def time_peer_training(peer: str, fields: list[Any]) -> dict[str, Any]:
    import torch

    job, torch.backends.cudnn.benchmark = Job(*fields), True
    clock = StepClock(job.steps, job.batch_size, 10 + SETTLING_STEPS if job.device == "cuda" else 1, job.seconds)
    with TemporaryDirectory() as temporary_directory, contextlib.suppress(StopBenchmark):
        TRAINERS[peer](job, clock, temporary_directory)
    return clock.summarize()


def link_dataset(market: str, temporary_directory: str, *names: str) -> str:
    """A root under which a peer finds the dataset where it expects it. Some would download it otherwise."""
    (expected := Path(temporary_directory, *names)).parent.mkdir(exist_ok=True)
    expected.symlink_to(Path(market).resolve())
    return temporary_directory


def build_torchreid_data(market: str, temporary_directory: str, use_gpu: bool = False, **settings: Any) -> Any:
    from torchreid.data import ImageDataManager

    root = link_dataset(market, temporary_directory, "market1501", "Market-1501-v15.09.15")
    return ImageDataManager(root, "market1501", height=256, width=128, use_gpu=use_gpu, **settings)


def build_torchreid_network(model: str, identities: int, loss: str) -> Any:
    from torchreid import models

    if BACKBONES[model] == "resnet50":
        return models.resnet.ResNet(identities, loss, models.resnet.Bottleneck, [3, 4, 6, 3], last_stride=1)
    return models.build_model(BACKBONES[model], identities, loss, pretrained=False)


def train_torchreid(job: Job, clock: StepClock, temporary_directory: str) -> None:
    import torch
    import torchreid

    if not job.settings["model"].startswith("osnet_x"):
        recipe = {
            "transforms": ["random_flip", "random_crop", "random_erase"],
            "train_sampler": "RandomIdentitySampler",
        }
        loss, optimizer, engine = "triplet", "adam", torchreid.engine.ImageTripletEngine
    else:
        recipe = {"transforms": ["random_flip"]}
        loss, optimizer, engine = "softmax", "amsgrad", torchreid.engine.ImageSoftmaxEngine
    on_gpu = job.device == "cuda"
    data = build_torchreid_data(
        job.market, temporary_directory, on_gpu, batch_size_train=job.batch_size, workers=job.workers, **recipe
    )
    model = build_torchreid_network(job.settings["model"], data.num_train_pids, loss).to(job.device)
    if on_gpu:  # it has no mixed precision of its own
        model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
        model.register_forward_hook(lambda *call: torch.utils._pytree.tree_map(torch.Tensor.float, call[2]))
    clock.attach_to_model(lambda module: module is model)
    optimizer = torchreid.optim.build_optimizer(model, optimizer)
    schedule = torchreid.optim.build_lr_scheduler(optimizer, stepsize=99)
    engine(data, model, optimizer=optimizer, scheduler=schedule, use_gpu=on_gpu).run(temporary_directory, max_epoch=99)


def _run_training_loop(
    clock: StepClock, batches: Iterable[Any], compute_loss: Callable[[Any], Any], optimizer: Any, device: str
) -> None:
    """Their loops without their logging, which can only slow them."""
    import torch

    scaler = torch.amp.GradScaler(device, enabled=device == "cuda")
    for batch in batches:
        clock.record_step()
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(device, enabled=device == "cuda"):
            loss = compute_loss(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def train_fastreid(job: Job, clock: StepClock, temporary_directory: str) -> None:
    collections.Mapping = collections.abc.Mapping
    os.environ["FASTREID_DATASETS"] = link_dataset(job.market, temporary_directory, "Market-1501-v15.09.15")
    from fastreid import config, modeling, solver
    from fastreid.data import build
    from fastreid.utils.events import EventStorage
    from torch.utils.data import DataLoader

    if job.device == "cpu":  # its own loader opens a CUDA stream
        build.DataLoaderX = lambda _, **settings: DataLoader(**settings | {"pin_memory": False})
    settings = config.get_cfg()
    settings.merge_from_file(str(Path(config.__file__).parents[2] / "configs/Market1501/bagtricks_R50.yml"))
    backbone, name = settings.MODEL.BACKBONE, job.settings["model"]
    backbone.PRETRAIN, settings.MODEL.DEVICE = False, job.device
    if name.startswith("osnet_x"):  # its recipe is flips and cross-entropy alone
        settings.merge_from_list(["MODEL.LOSSES.NAME", ("CrossEntropyLoss",), "INPUT.REA.ENABLED", False])
        settings.INPUT.PADDING.ENABLED = False
    if BACKBONES[name] != "resnet50":
        backbone.NAME, backbone.DEPTH = "build_osnet_backbone", BACKBONES[name].removeprefix("osnet_")
        backbone.FEAT_DIM = {"x1_0": 512, "x0_75": 384, "x0_5": 256, "x0_25": 128}[backbone.DEPTH]
    settings.DATALOADER.NUM_WORKERS, settings.SOLVER.IMS_PER_BATCH = job.workers, job.batch_size
    loader = build.build_reid_train_loader(settings)
    settings.MODEL.HEADS.NUM_CLASSES = loader.dataset.num_classes
    model = modeling.build_model(settings).train()
    with EventStorage():
        optimizer, _ = solver.build_optimizer(settings, model)
        _run_training_loop(clock, loader, lambda batch: sum(model(batch).values()), optimizer, job.device)


def load_transreid_config(model: str, device: str) -> Any:
    import torch

    sys.path.insert(0, code := os.environ["TRANSREID_CODE"])
    sys.modules["torch._six"] = SimpleNamespace(container_abcs=collections.abc)
    if device == "cpu":
        torch.Tensor.cuda = lambda tensor: tensor
    from config import cfg

    cfg.merge_from_file(f"{code}/configs/Market/{'vit_base' if model == 'vit' else 'vit_transreid_stride'}.yml")
    cfg.MODEL.PRETRAIN_CHOICE = "none"
    return cfg


def train_transreid(job: Job, clock: StepClock, temporary_directory: str) -> None:
    config = load_transreid_config(job.settings["model"], job.device)
    from datasets import make_dataloader
    from loss import make_loss
    from model import make_model
    from solver import make_optimizer

    config.DATALOADER.NUM_WORKERS, config.SOLVER.IMS_PER_BATCH = job.workers, job.batch_size
    config.DATASETS.ROOT_DIR = link_dataset(job.market, temporary_directory, "market1501")
    loader, *_, classes, cameras, views = make_dataloader(config)
    model, (loss, centers) = (
        make_model(config, classes, cameras, views).to(job.device).train(),
        make_loss(config, classes),
    )

    def compute_loss(batch: Any) -> Any:
        images, identity, camera, view = (part.to(job.device) for part in batch)
        return loss(*model(images, identity, cam_label=camera, view_label=view), identity, camera)

    _run_training_loop(
        clock, chain.from_iterable(repeat(loader)), compute_loss, make_optimizer(config, model, centers)[0], job.device
    )


def set_up_deen(code: str, temporary_directory: str, device: str = "cpu") -> None:
    import torch
    from PIL import Image

    os.chdir(temporary_directory)
    sys.path.insert(0, code)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0" * (device == "cuda")
    if not torch.cuda.is_available():
        torch.Tensor.cuda = lambda tensor: tensor
    Image.ANTIALIAS = Image.Resampling.LANCZOS
    import resnet

    if not hasattr(resnet, "with_download"):
        resnet.with_download = resnet.resnet50
        resnet.resnet50 = lambda pretrained, **settings: resnet.with_download(False, **settings)


def run_deen_script(code: str, script: str, *arguments: object) -> str:
    from torch.utils import tensorboard

    sys.modules["tensorboardX"], sys.argv = tensorboard, [script, "--dataset", "sysu", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(f"{code}/{script}", run_name="__main__")
    return output.getvalue()


def train_deen(job: Job, clock: StepClock, temporary_directory: str) -> None:
    """Its train.py, on the synthetic images that `workloads.draw_sysu` has put beside the others."""
    set_up_deen(code := os.environ["DEEN_CODE"], str(Path(job.market).parent), job.device)
    clock.attach_to_model(lambda module: type(module).__name__ == "embed_net")
    gpu = ["--gpu", 0] * (job.device == "cuda")
    run_deen_script(code, "train.py", "--batch-size", job.batch_size // 8, "--workers", job.workers, *gpu)


def train_reference(job: Job, clock: StepClock, temporary_directory: str) -> None:
    """Our network, sampler and losses, in the loop of a PyTorch tutorial."""
    import numpy as np
    import torch
    from PIL import Image
    from torchvision import transforms

    from reidzoo import build_dataset
    from reidzoo.config.overrides import nest_keys
    from reidzoo.core.samples import Modality
    from reidzoo.inference.encoding import build_loader
    from reidzoo.runtime.devices import Runtime
    from reidzoo.training.stages import plan_stages
    from reidzoo.zoo.build import build_configured_model, configure

    config, runtime = (
        configure(nest_keys(job.settings | {"train.batch_size": job.batch_size}))[0],
        Runtime.choose(job.device),
    )
    dataset = build_dataset(**config.dataset)
    model = (
        build_configured_model(config, None, dataset.info).to(job.device, memory_format=torch.contiguous_format).train()
    )
    stage, table = plan_stages(config, model, dataset, runtime)[0], dataset.train
    for part in stage.frozen:
        part.eval().requires_grad_(False)
    size, loader = model.preprocessing.size, build_loader(model, table, dataset.name, runtime)
    steps = [transforms.Resize(size), transforms.RandomCrop(size, 10), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])

    def compute_loss(rows: np.ndarray) -> Any:
        rows = rows[np.argsort(table.modality[rows], kind="stable")]
        paths = table.source[rows[table.modality[rows] != Modality.TEXT]]
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        batch = loader._gather_labels(loader._upload_rows(rows, None, None), images)
        return sum(stage.objective(model(batch), batch))

    trained = [tensor for tensor in (*model.parameters(), *stage.objective.parameters()) if tensor.requires_grad]
    sgd = stage.recipe.optimizer.name == "sgd"
    optimizer = torch.optim.SGD(trained, 1e-3, 0.9) if sgd else torch.optim.Adam(trained, 1e-4)
    _run_training_loop(clock, stage.sampler.epoch(np.random.default_rng(0)), compute_loss, optimizer, job.device)


TRAINERS = {
    "torchreid": train_torchreid,
    "fastreid": train_fastreid,
    "transreid": train_transreid,
    "deen": train_deen,
    "plain": train_reference,
}
