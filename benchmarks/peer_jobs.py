"""What a peer's user writes to evaluate, embed, index, search and export, around that peer's own network.

One process does every job, and a job's command is charged the start, its own first call and the exit. Later jobs
thus find the network warm, which favors the peer. Features are searched with faiss.
"""

import os
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from harness import read_memory_gb, time_call
from peers import BACKBONES, build_torchreid_network, load_transreid_config, set_up_deen
from workloads import generate_captions, list_images

Workload = dict[str, Any]


class Peer(NamedTuple):
    extract: Callable[[list[str], bool], Any]  # (paths, with mirror images) to features
    network: Any = None  # to export
    rank: Callable[..., Any] | None = (
        None  # its evaluator. boxmot's runs only its PyTorch back end, torchreid's network
    )


def build_file_extractor(
    forward: Callable[[Any], Any], workload: Workload, batch_size: int
) -> Callable[[list[str], bool], Any]:
    import torch
    from PIL import Image
    from torchvision import transforms

    steps = (
        transforms.Resize(workload["image_size"]),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    )
    transform = transforms.Compose(steps)

    @torch.no_grad()
    def extract(paths: list[str], flip: bool) -> Any:
        chunks = []
        for first in range(0, len(paths), batch_size):
            images = torch.stack(
                [transform(Image.open(path).convert("RGB")) for path in paths[first : first + batch_size]]
            )
            chunks.append(forward(images) + forward(images.flip(3)) if flip else forward(images))
        if isinstance(chunks[0], dict):
            return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return torch.nn.functional.normalize(torch.cat(chunks)).numpy()

    return extract


def rank_by_sorting(distances: Any, query_ids: Any, gallery_ids: Any, *cameras: Any) -> float:
    matches = gallery_ids[distances.argsort(1)] == query_ids[:, None]
    return float(((matches.cumsum(1) / range(1, 1 + len(gallery_ids)) * matches).sum(1) / matches.sum(1)).mean())


def _load_weights(network: Any, file: Path) -> Any:
    """`set_up_peer` saves the weights that a timed process reads."""
    import torch

    if file.exists():
        network.load_state_dict(torch.load(file))
    else:
        torch.save(network.state_dict(), file)
    return network.eval()


def load_torchreid(workload: Workload) -> Peer:
    from torchreid.metrics import rank

    assert rank.IS_CYTHON_AVAI, "build torchreid's Cython evaluator first"
    network = _load_weights(
        build_torchreid_network(workload["name"], 751, "softmax"), Path(workload["directory"], "torchreid.pth")
    )
    return Peer(
        build_file_extractor(network, workload, 16 if "osnet" in workload["name"] else 4), network, rank.evaluate_rank
    )


def load_boxmot(workload: Workload) -> Peer:
    """On OpenVINO, the fastest of its four CPU back ends, from a graph that is exported beforehand."""
    import cv2
    import numpy as np
    from boxmot.reid.core import ReID

    directory = Path(workload["directory"], f"{BACKBONES[workload['name']]}_market1501_openvino_model")
    if not directory.exists():
        import openvino
        import torch

        network, example = load_torchreid(workload).network, torch.rand(1, 3, *workload["image_size"])
        graph = openvino.convert_model(network, input=[example.shape], example_input=example)
        openvino.save_model(graph, directory / "model.xml", compress_to_fp16=False)
    model = ReID(directory, device="cpu")

    def extract(paths: list[str], flip: bool) -> Any:
        return np.concatenate(
            [model([cv2.imread(path) for path in paths[n : n + 16]]) for n in range(0, len(paths), 16)]
        )

    return Peer(extract)


def load_transreid(workload: Workload) -> Peer:
    import torch

    config = load_transreid_config(workload["name"], "cpu")
    from model import make_model
    from utils.metrics import eval_func

    network = _load_weights(make_model(config, 751, 6, 0), Path(workload["directory"], "transreid.pth"))
    forward = network.forward
    network.forward = lambda images: forward(images, cam_label=torch.zeros(1).long())
    return Peer(build_file_extractor(network, workload, 8), network, lambda *labelled: eval_func(*labelled, max_rank=5))


def load_deen(workload: Workload) -> Peer:
    import torch

    set_up_deen(os.environ["DEEN_CODE"], workload["directory"])
    from model import embed_net

    network = _load_weights(embed_net(395, "sysu"), Path(workload["directory"], "deen.pth"))

    forward = network.forward

    def forward_concatenated(images: Any) -> Any:
        return torch.cat(forward(images, images, 1)).view(6, images.shape[0], -1).transpose(0, 1).flatten(1)

    network.forward = forward_concatenated
    return Peer(build_file_extractor(network, workload, 2), network, rank_by_sorting)


def load_reference(workload: Workload) -> Peer:
    """Our network as it is written, called as any PyTorch model is."""
    import torch

    from reidzoo import build_model

    network = build_model(weights=Path(workload["directory"], "model.safetensors")).to(
        memory_format=torch.contiguous_format
    )
    if workload["has_features"]:
        forward = network.forward
        network.forward = lambda inputs: forward(inputs)["embedding"]
    return Peer(
        build_file_extractor(network, workload, 16 if "osnet" in workload["name"] else 4), network, rank_by_sorting
    )


PEERS = {
    "torchreid": load_torchreid,
    "boxmot": load_boxmot,
    "transreid": load_transreid,
    "deen": load_deen,
    "plain": load_reference,
}


def set_up_peer(peer: str, workload: Workload) -> dict[str, Any]:
    PEERS[peer](workload)
    return {}


def time_peer_jobs(name: str, workload: Workload, launched: float) -> dict[str, Any]:
    """By job and size: the seconds of the command, less its exit, and of a call once it is warm."""
    import numpy as np
    import torch

    torch.set_grad_enabled(False)
    peer, directory = PEERS[name](workload), Path(workload["directory"])
    rows: dict[str, Any] = {}
    start, query = time.time() - launched, list_images(directory / "market/small")[:1]

    faiss_import = time_call(import_module, "faiss")
    faiss = faiss_import["result"]

    def record(job: str, size: str, *parts: dict[str, Any], before: float = 0) -> None:
        first, warm = (sum(part[key] for part in parts) for key in ("first", "warm"))
        rows[f"{job} {size}"] = {"command": start + before + first, "python": warm, "gb": read_memory_gb("VmHWM")}

    def score_captions(sentences: list[str], images: Any) -> Any:
        encoded = peer.network(sentences)
        if workload["has_features"]:
            return encoded.numpy() @ images.T
        import pair_scoring

        loop = {"gna_rnn": pair_scoring.build_gna_loop, "galm": pair_scoring.build_galm_loop}[workload["name"]]
        score_caption = loops.get(id(images)) or loops.setdefault(id(images), loop(peer.network, images))
        return np.array(
            [score_caption({key: value[n] for key, value in encoded.items()}) for n in range(len(sentences))]
        )

    def evaluate(features: Any, count: int) -> Any:
        identity, camera = np.arange(count) // 8, np.arange(count) % 4
        if workload["task"] == "text":
            sentences = generate_captions(count)
            return peer.rank(
                -np.concatenate([score_captions(sentences[n : n + 8], features) for n in range(0, count, 8)]),
                identity,
                identity,
            )
        is_query = camera == 0
        distances = 1 - features[is_query] @ features[~is_query].T
        return peer.rank(distances, identity[is_query], identity[~is_query], camera[is_query], camera[~is_query])

    def write_index(features: Any) -> None:
        if not workload["has_features"]:
            return torch.save(features, directory / "index")
        (flat := faiss.IndexFlatIP(features.shape[1])).add(features)
        return faiss.write_index(flat, str(directory / "index"))

    def search(index: Any) -> Any:
        if not workload["has_features"]:
            return score_captions([workload["caption"]], index).argsort()
        return index.search(
            peer.network([workload["caption"]]).numpy() if workload["task"] == "text" else peer.extract(query, False),
            10,
        )

    loops: dict[int, Any] = {}
    for size, count in workload["images"].items():
        paths = list_images(directory / "market" / size)
        extracted = time_call(peer.extract, paths, False, repeat_slow_call=size == "small")
        features = extracted["result"]
        if workload["has_features"]:
            record("embed", size, extracted, time_call(np.save, directory / "features", features) | {"warm": 0})
        record("index", size, extracted, time_call(write_index, features) | {"warm": 0}, before=faiss_import["first"])
        if peer.rank:  # `evaluate_model` reads its weights at each call, so a call is charged that here too
            mirrored = [extracted] * (1 + workload["flip"])
            record(
                "evaluate",
                size,
                *mirrored,
                time_call(evaluate, features, count),
                time_call(PEERS[name], workload) | {"first": 0},
            )

        source_rows = np.arange(workload["stored"][size]) % count
        write_index(
            features[source_rows]
            if workload["has_features"]
            else {key: rows[source_rows] for key, rows in features.items()}
        )
        opened = time_call(faiss.read_index if workload["has_features"] else torch.load, str(directory / "index"))
        record("search", size, time_call(search, opened["result"]), before=faiss_import["first"] + opened["first"])
    if peer.network and workload["has_features"]:
        record("export", "one size", time_call(export, peer.network, workload))
    return rows | {"ended": time.time()}


def export(network: Any, workload: Workload) -> None:
    """As torchreid's tools/export.py does it, with the faster of torch's two exporters."""
    import onnx
    import torch

    file, example = f"{workload['directory']}/peer.onnx", torch.rand(1, 3, *workload["image_size"])
    torch.onnx.export(
        network, example, file, input_names=["images"], dynamic_axes={"images": {0: "batch"}}, dynamo=False
    )
    onnx.checker.check_model(graph := onnx.load(file))
    onnx.save(graph, file)
