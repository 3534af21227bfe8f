"""`Extractor` on a GPU, from files and from frames with 20 boxes, beside torchreid's network behind a DataLoader.

The peer's 12 workers are started and its cuDNN algorithms tuned before the clock runs. It is timed as torchreid runs
it, in float32, and with bf16 autocast added. Both sides return their features to the host.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import Targets, dispatch_contestant, run_in_turn, wait_for_turn
from peers import build_torchreid_network
from PIL import Image
from workloads import list_images

MODELS = ("bot", "osnet_x1_0")
BOX_COUNT, FRAME_SIZE, WORKER_COUNT, PEER_BATCH_SIZE = 20, (720, 1280), 12, 128
Frame = tuple[np.ndarray, np.ndarray]  # pixels and boxes


def make_frames(count: int) -> list[Frame]:
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(*FRAME_SIZE, 3), dtype=np.uint8)
    sizes = random.integers(80, 320, (count, BOX_COUNT, 1)) * [0.4, 1]
    corners = random.random(sizes.shape) * (FRAME_SIZE[::-1] - sizes)
    return [(pixels, boxes) for boxes in np.concatenate([corners, corners + sizes], axis=2).round().astype(int)]


def measure_rates(jobs: dict[str, Callable[[], int]]) -> dict[str, float]:
    """Images per second in each job's second run. A job returns its image count."""
    for job in jobs.values():
        job()
    wait_for_turn()
    rates = {}
    for name, job in jobs.items():
        start_time = time.perf_counter()
        rates[name] = job() / (time.perf_counter() - start_time)
    return rates


def time_extractor(model: str, directory: str, file_count: int, frame_count: int, device: str) -> dict[str, float]:
    from reidzoo import Extractor, build_model

    extractor = Extractor(build_model(model, pretrained=False), device=device, compile=False, cuda_graph=True)
    paths, frames = list_images(directory)[:file_count], make_frames(frame_count)
    return measure_rates(
        {"files": lambda: len(extractor(paths)), "frames": lambda: sum(len(extractor(*frame)) for frame in frames)}
    )


def time_torchreid(
    model: str, directory: str, file_count: int, frame_count: int, device: str, autocast: bool
) -> dict[str, float]:
    import torch
    from torch.utils.data import DataLoader
    from torchreid.data.transforms import build_transforms
    from torchreid.utils import read_image

    torch.backends.cudnn.benchmark = True
    network, transform = build_torchreid_network(model, 1, "softmax").to(device).eval(), build_transforms(256, 128)[1]

    def read_files(paths: list[str]) -> torch.Tensor:
        return torch.stack([transform(read_image(path)) for path in paths])

    def crop_frame(frame: Frame) -> torch.Tensor:
        crops = (frame[0][top:bottom, left:right] for left, top, right, bottom in frame[1])
        return torch.stack([transform(Image.fromarray(crop)) for crop in crops])

    def build_job(items: list[Any], batch_size: int | None, collate: Callable[..., Any]) -> Callable[[], int]:
        workers: dict[str, Any] = {"num_workers": WORKER_COUNT, "multiprocessing_context": "fork"}
        loader = DataLoader(items, batch_size, collate_fn=collate, pin_memory=True, persistent_workers=True, **workers)

        @torch.no_grad()
        @torch.autocast(device, torch.bfloat16, enabled=autocast)
        def extract_features() -> int:
            return sum(len(network(images.to(device, non_blocking=True)).cpu()) for images in loader)

        return extract_features

    files = build_job(list_images(directory)[:file_count], PEER_BATCH_SIZE, read_files)
    return measure_rates({"files": files, "frames": build_job(make_frames(frame_count), None, crop_frame)})


def list_contestants(directory: Path, file_count: int, frame_count: int, device: str) -> dict[str, tuple[Any, ...]]:
    calls: dict[str, tuple[Any, ...]] = {}
    for model in MODELS:
        workload = model, str(directory), file_count, frame_count, device
        calls[f"{model}: reidzoo"] = (time_extractor, *workload)
        calls[f"{model}: torchreid in float32"] = (time_torchreid, *workload, False)
        calls[f"{model}: torchreid with autocast"] = (time_torchreid, *workload, device == "cuda")
    return calls


def main() -> int:
    dispatch_contestant(time_extractor, time_torchreid)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="of JPEG crops")
    parser.add_argument("--files", type=int, default=20_000, help="at most")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments, targets = parser.parse_args(), Targets()
    results = run_in_turn(list_contestants(arguments.directory, arguments.files, arguments.frames, arguments.device))
    if any("error" in row for row in results.values()):
        return 1
    for model in MODELS:
        actual, *peers = (row for name, row in results.items() if name.startswith(f"{model}: "))
        for source, rate in actual.items():
            targets.check(f"{model} from {source}, times the peer", rate / max(p[source] for p in peers), at_least=2)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
