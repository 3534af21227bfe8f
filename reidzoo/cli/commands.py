"""One handler per command: parse the arguments, call the command's Python function, and print its result.

Each handler imports its function when it runs, so that a command loads only the libraries that it needs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from reidzoo.cli.arguments import parse_grid, parse_keywords, split_plugins
from reidzoo.cli.formatting import format_calibration, format_components, format_matches
from reidzoo.config.overrides import nest_keys, parse_arguments
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import load_plugins
from reidzoo.runtime.console import log_to_console

_CONFIG_FLAGS = ("--cfg", "job", "--resolve")  # Hydra's spelling


@log_to_console()
def run_command(command: str, arguments: Sequence[str]) -> None:
    """Run `command`, which must be a key of `HANDLERS`."""
    plugins, arguments = split_plugins(arguments)
    load_plugins(plugins)
    HANDLERS[command](arguments)


def _run_train(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.training import train

    _run_configured_job(train, arguments)


def _run_evaluate(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.evaluation import evaluate_model

    _run_configured_job(evaluate_model, arguments)


def _run_configured_job(job: Callable[..., Any], arguments: Sequence[str]) -> None:
    from reidzoo.jobs.preparation import build_job_config
    from reidzoo.runtime.distributed import initialize_world

    if "--cfg" in arguments:
        settings = parse_arguments(argument for argument in arguments if argument not in _CONFIG_FLAGS)
        if "features" in settings:
            raise ReidError("--cfg prints a model's settings, and features= uses no model. Remove one of them.")
        print(build_job_config(nest_keys(settings))[0].to_yaml(), end="")
    elif (metrics := job(parse_arguments(arguments))) is not None and initialize_world().is_rank_zero:
        print(metrics)


def _run_benchmark(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.sweeps.run import benchmark

    settings, grid = parse_grid([argument for argument in arguments if argument != "--plan"])
    if results_file := benchmark(settings, grid=grid, plan_only="--plan" in arguments):
        print(results_file.read_text(encoding="utf-8"), end="")


def _run_download(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.download import download_weights

    settings, grid = parse_grid(arguments)
    files = download_weights(settings, grid=grid)
    for source, path in files.items():
        print(f"{source}\n  {path}")
    print(f"The cache has every weight file that these settings need ({len(files)}).")


def _run_report(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.reporting import ReportOptions, report

    results_file = report(**ReportOptions.parse(parse_arguments(arguments)).model_dump())
    print(results_file.read_text(encoding="utf-8"), end="")


def _run_list(categories: Sequence[str]) -> None:
    from reidzoo.jobs.listing import CATEGORIES, list_components

    defaults = ("models", "datasets")
    for category in categories or defaults:
        print(format_components(category, list_components(category)))
    if not categories:
        print("See also: reidzoo list", *(category for category in CATEGORIES if category not in defaults))


def _run_inspect(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.inspection import inspect_dataset

    inspection = inspect_dataset(parse_arguments(arguments))
    print(inspection)
    if inspection.errors:
        raise ReidError("\n".join(inspection.errors))


def _run_keypoints(arguments: Sequence[str]) -> None:
    from reidzoo.inference.keypoints import detect_keypoints

    file = detect_keypoints(**parse_keywords(detect_keypoints, arguments))
    print(f"Wrote {file}. To use it, add dataset.keypoints={file} to train or evaluate.")


def _run_embed(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.embedding import embed_images
    from reidzoo.jobs.skipped_images import require_no_skipped_images

    result = embed_images(**parse_keywords(embed_images, arguments))
    row_count, embedding_dim = result.features.shape
    print(f"Wrote {row_count:,} x {embedding_dim} features to {result.output}.")
    require_no_skipped_images(result.skipped, row_count + len(result.skipped))


def _run_index(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.indexing import index_images
    from reidzoo.jobs.skipped_images import require_no_skipped_images

    keywords = parse_keywords(index_images, arguments)
    result = index_images(**keywords)
    print(f"Wrote {result.output}, with {len(result.gallery):,} images.")
    if keywords["approximate"] or keywords["recall"]:
        print(f"Approximate search finds {result.gallery.recall:.1%} of the ten best matches.")
    require_no_skipped_images(result.skipped, result.image_count)


def _run_search(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.search import search_gallery

    keywords = parse_keywords(search_gallery, arguments, format=(Literal["table", "json"], "table"))
    output_format = keywords.pop("format")
    print(format_matches(search_gallery(**keywords), output_format))


def _run_calibrate(arguments: Sequence[str]) -> None:
    from reidzoo.jobs.calibration import calibrate

    for search_type, calibration in calibrate(**parse_keywords(calibrate, arguments)).items():
        print(format_calibration(search_type, calibration))


def _run_export(arguments: Sequence[str]) -> None:
    from reidzoo.inference.onnx_export import export

    export(**parse_keywords(export, arguments))


HANDLERS = {
    "train": _run_train,
    "evaluate": _run_evaluate,
    "benchmark": _run_benchmark,
    "download": _run_download,
    "report": _run_report,
    "list": _run_list,
    "inspect": _run_inspect,
    "keypoints": _run_keypoints,
    "embed": _run_embed,
    "index": _run_index,
    "search": _run_search,
    "calibrate": _run_calibrate,
    "export": _run_export,
}
