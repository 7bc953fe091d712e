"""Regenerates the graphs that ship in the package: python -m mcan_jax.onnx.bundled_graphs"""

from pathlib import Path

from mcan_jax import bundled
from mcan_jax.config import loading
from mcan_jax.config.building import build_model
from mcan_jax.models.interface import init_variables
from mcan_jax.onnx import graph_cache, graph_generation
from mcan_jax.storage.model_file import TrainedModel, read_model_file

RECIPES = ("mcan", "mcan_paper", "mobile_unet")


def main() -> None:
    graphs = list_bundled_graphs()
    for path, (model, with_clicks) in graphs.items():
        weights = model.get_graph_weights(with_clicks=with_clicks)
        graph = graph_generation.generate_graph(model.to_float32().config, weights, with_clicks=with_clicks)
        graph_cache.write_graph(path, graph)
        print(path)
    for stale_path in set(bundled.GRAPH_DIRECTORY.iterdir()).difference(graphs):
        stale_path.unlink()


def list_bundled_graphs() -> dict[Path, tuple[TrainedModel, bool]]:
    """Maps each graph that `RECIPES` and the bundled models need to its model and its `with_clicks` value."""
    graphs = {}
    for model in (*map(_create_model, RECIPES), *map(read_model_file, bundled.BUNDLED_MODELS.values())):
        for with_clicks in graph_cache.list_click_variants(model):
            filename = graph_cache.compute_graph_filename(model, with_clicks=with_clicks)
            graphs[bundled.GRAPH_DIRECTORY / filename] = model, with_clicks
    return graphs


def _create_model(recipe: str) -> TrainedModel:
    config = loading.load_config(recipe, {})
    variables = init_variables(build_model(config), seed=0, image_size=config.data.image_size)
    return TrainedModel.from_config(config, variables)


if __name__ == "__main__":
    main()
