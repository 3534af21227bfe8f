"""`reidzoo list`: the names that commands accept, with a summary of each."""

from reidzoo.config.recipes import CONFIGS, list_models, read_recipe, read_settings
from reidzoo.core import registry
from reidzoo.core.errors import make_unknown_name_error
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.zoo.papers import format_paper_headline, load_paper_figures

_REGISTRIES = {
    "datasets": registry.DATASETS,
    "losses": registry.LOSSES,
    "samplers": registry.SAMPLERS,
    "augmentations": registry.AUGMENTATIONS,
    "rerank": registry.RERANKERS,
}
CATEGORIES = ("models", "papers", "sweeps", *_REGISTRIES)


def list_components(category: str = "models", *, plugins: PluginSources = None) -> dict[str, str]:
    """List what is available in one category, plugins included, as `reidzoo list` does.

    Args:
        category: `"models"`, `"datasets"`, `"losses"`, `"samplers"`, `"augmentations"`, `"rerank"`, `"sweeps"`, or
            `"papers"` for the scores that each model's paper reports.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        A one-line summary for each name. For `"papers"`, each model's summary has one line per benchmark.

    Example:
        ```python
        for name, summary in list_components("losses").items():
            print(name, summary)
        ```
    """
    load_plugins(plugins)
    if category == "models":
        return {name: read_recipe(name).summary + format_paper_headline(name) for name in list_models()}
    if category == "papers":
        figures = load_paper_figures()
        names = dict.fromkeys(figure.model for figure in figures)
        return {name: "\n".join(str(figure) for figure in figures if figure.model == name) for name in names}
    if category == "sweeps":
        return {file.stem: read_settings(file)["summary"] for file in sorted(CONFIGS.glob("sweep/*.yaml"))}
    if category not in _REGISTRIES:
        raise make_unknown_name_error("category", category, CATEGORIES)
    return _REGISTRIES[category].list_summaries()
