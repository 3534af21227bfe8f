"""Scoring captions against images with GNA-RNN and GALM at paper size, beside a plain PyTorch loop.

The loop scores one caption at a time against a gallery whose own features are computed beforehand. Weights and
encoded rows are random, with CUHK-PEDES's test size and caption lengths. The lower bound is the arithmetic that each
pair needs, at the best rate that a large matrix product reaches here in the same precision.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import StopBenchmark, Targets, dispatch_contestant, measure_call, read_memory_gb, run_isolated
from torch import Tensor, nn
from torch.nn.functional import normalize

from reidzoo import build_model
from reidzoo.core.samples import DatasetInfo, Modality
from reidzoo.datasets.captions import build_caption_table, build_text_protocols
from reidzoo.evaluation.evaluator import EncodedRows, score_protocol
from reidzoo.evaluation.metrics import Averaging
from reidzoo.inference.backends.torch_backend import get_pair_scorer
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.matmul import compute_dot_products

CAPTIONS, IMAGES, WORDS = 6156, 3074, 5000
SAMPLE_SIZES = {"gna_rnn": 4, "galm": 128}  # captions that both sides score
Outputs = dict[str, Tensor]


def make_encoded_rows(name: str) -> tuple[Any, Outputs, Outputs]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = build_model(name, pretrained=False, dataset=DatasetInfo(words=tuple((str(n), 9) for n in range(WORDS))))
    if name == "gna_rnn":
        length = (23.5 + 7 * torch.randn(CAPTIONS)).round().clamp(8, 50)
        tokens = torch.randint(2, WORDS, (CAPTIONS, 50)) * (torch.arange(50) < length[:, None])
        return (
            model,
            {"tokens": tokens, "length": length},
            {key: torch.randn(IMAGES, 512) for key in ("units", "context")},
        )

    def make_unit_vectors(*shape: int) -> Tensor:
        values = torch.randn(*shape, 1024)
        return normalize(values, dim=-1, out=values)

    length = torch.randint(3, 9, (CAPTIONS,))
    phrases = make_unit_vectors(CAPTIONS, 10).mul_((torch.arange(10) < length[:, None])[..., None])
    captions = {
        "global": make_unit_vectors(CAPTIONS),
        "sentence": make_unit_vectors(CAPTIONS),
        "phrases": phrases,
        "length": length,
    }
    return (
        model,
        captions,
        {
            "global": make_unit_vectors(IMAGES),
            "regions": make_unit_vectors(IMAGES, 24),
            "parts": make_unit_vectors(IMAGES, 6),
            "part_regions": make_unit_vectors(IMAGES, 6),
        },
    )


def build_gna_loop(model: Any, images: Outputs) -> Callable[[Outputs], Tensor]:
    lstm, order = nn.LSTM(1024, 512), torch.arange(2048).view(4, -1)[[0, 1, 3, 2]].flatten()
    lstm.weight_ih_l0[:] = torch.cat([model.from_word.weight, model.from_image.weight], dim=1)[order]
    lstm.weight_hh_l0[:], lstm.bias_ih_l0[:], lstm.bias_hh_l0[:] = (
        model.from_state.weight[order],
        model.from_word.bias[order],
        0,
    )

    attention = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.Softmax(-1))
    attention.load_state_dict(model.attention.state_dict())

    def score(caption: Outputs) -> Tensor:
        words = model.words(caption["tokens"][: int(caption["length"])])
        states = lstm(
            torch.cat(
                [words[:, None].expand(-1, len(images["context"]), -1), images["context"].expand(len(words), -1, -1)],
                dim=2,
            )
        )[0]
        return (model.gate(states).sigmoid() * attention(states) * images["units"]).sum((0, 2))

    return score


def build_galm_loop(model: Any, images: Outputs) -> Callable[[Outputs], Tensor]:
    def score(caption: Outputs) -> Tensor:
        phrases, cosines = caption["phrases"][: caption["length"]], images["regions"] @ caption["sentence"]
        attended = normalize((images["parts"] @ phrases.T).softmax(2) @ phrases, dim=2)
        local = (cosines * (cosines.softmax(1) >= 1 / 24)).mean(1) + (attended * images["part_regions"]).sum(2).mean(1)
        return images["global"] @ caption["global"] + local

    return score


def time_sample(name: str, precision: str, looped: bool) -> dict[str, Any]:
    model, captions, images = make_encoded_rows(name)
    runtime, captions = (
        Runtime.choose("cpu", precision),
        {key: value[: SAMPLE_SIZES[name]] for key, value in captions.items()},
    )
    scorer, score_caption = (
        get_pair_scorer(model, runtime),
        (build_gna_loop if name == "gna_rnn" else build_galm_loop)(model, images),
    )

    def run_once() -> list[float]:
        if not looped:
            return scorer(captions, images)[-1, :50].tolist()
        with runtime.autocast():
            return [
                score_caption({key: value[n] for key, value in captions.items()}) for n in range(SAMPLE_SIZES[name])
            ][-1][:50].tolist()

    length = float(captions["length"].float().mean())
    multiplications = (
        (length - 1) * 512 * 2048 + length * 2 * 512**2 if name == "gna_rnn" else (25 + 12 * length) * 1024
    )
    return measure_call(run_once, 3 if name == "gna_rnn" or not looped else 1) | {
        "flops": 2 * multiplications * SAMPLE_SIZES[name] * IMAGES
    }


def measure_peak_flops(precision: str) -> dict[str, Any]:
    first, second = torch.randn(4096, 1024), torch.randn(2048, 1024)
    with Runtime.choose("cpu", precision).autocast():
        forms = (
            measure_call(lambda form=form: form(first, second).shape, 9)
            for form in (compute_dot_products, nn.functional.linear)
        )
        return {"rate": 2 * first.numel() * len(second) / min(form["seconds"] for form in forms)}


def time_full_evaluation(name: str, limit: float) -> dict[str, Any]:
    """The evaluator at full size, stopped at the first tile that ends after `limit` seconds."""
    model, captions, images = make_encoded_rows(name)
    table = build_caption_table(
        (f"{n}.jpg", n // 3, ["text"] * (2 + (n < CAPTIONS - 2 * IMAGES))) for n in range(IMAGES)
    )
    parts = [
        EncodedRows(table.find_rows(Modality.TEXT), captions),
        EncodedRows(table.find_rows(Modality.VISIBLE), images),
    ]
    scorer, start_time, pairs = get_pair_scorer(model, Runtime.choose("cpu")), time.perf_counter(), []

    def score_until_timeout(queries: Outputs, gallery: Outputs) -> Tensor:
        if time.perf_counter() - start_time > limit:
            raise StopBenchmark
        pairs.append((scores := scorer(queries, gallery)).numel())
        return scores

    with contextlib.suppress(StopBenchmark):
        score_protocol(parts, score_until_timeout, table, build_text_protocols(table)[0], Averaging())
    return {
        "seconds": time.perf_counter() - start_time,
        "fraction": sum(pairs) / (CAPTIONS * IMAGES),
        "gb": read_memory_gb("VmHWM"),
    }


def main() -> int:
    dispatch_contestant(time_sample, measure_peak_flops, time_full_evaluation)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--limit", type=float, default=60, help="seconds after which a full-size evaluation is cut short"
    )
    limit, targets = parser.parse_args().limit, Targets()
    precisions = sorted({"fp32", Runtime.choose("cpu").precision})
    rates = {precision: run_isolated(measure_peak_flops, precision)["rate"] for precision in precisions}
    for name in SAMPLE_SIZES:
        # GALM's cosines are always ranked in float32.
        rows = {
            p: (run_isolated(time_sample, name, p, False), run_isolated(time_sample, name, p, True))
            for p in (precisions if name == "gna_rnn" else ["fp32"])
        }
        for precision, (batched, loop) in rows.items():
            ratios = loop["seconds"] / batched["seconds"], batched["seconds"] * rates[precision] / batched["flops"]
            print(f"{name}, {precision}: {batched['seconds']:.2f} s, and the loop {loop['seconds']:.2f} s;", end=" ")
            print("{:.1f} times as fast, and {:.2f} times the lower bound".format(*ratios))
        batched, loop = rows["fp32"]
        targets.check(
            "thousandths from the loop's scores",
            1000 * np.abs(np.subtract(batched["result"], loop["result"])).max(),
            at_most=1,
        )
        batched, loop = (min(row[side]["seconds"] for row in rows.values()) for side in (0, 1))
        targets.check("times as fast as the fastest loop", loop / batched, at_least=2)
        full = run_isolated(time_full_evaluation, name, limit)
        print(f"  {full['fraction']:.0%} of {CAPTIONS:,} x {IMAGES:,} in {full['seconds']:.0f} s")
        targets.check("GB for the whole process", full["gb"], at_most=2)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
