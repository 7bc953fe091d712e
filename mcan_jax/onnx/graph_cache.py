"""Loads a model's ONNX graph from the package, the cache directory or its model file, or generates it."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import logging
import time
import zlib
from pathlib import Path

from lesion_io import filesystem
from mcan_jax import bundled
from mcan_jax.config.fields import get_model_references
from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.models.registry import MODELS
from mcan_jax.runtime import IMPORTED_AT, installation, settings
from mcan_jax.storage.model_file import TrainedModel

SOURCE_ROOT = Path(__file__).parents[2]
# The source files that determine a graph. A test compares them with the files that run during generation.
SOURCE_PATTERNS = (
    "mcan_jax/config/building.py",
    "mcan_jax/data/click_encoding.py",
    "mcan_jax/data/preprocess.py",
    "mcan_jax/models/**/*.py",
    "mcan_jax/onnx/*.py",
    "mcan_jax/ops/**/*.py",
)
EXCLUDED_FILENAMES = (
    "bundled_graphs.py",
    "graph_cache.py",
    "losses.py",
    "macs.py",
    "pretrained.py",
    "weight_conversion.py",
)
# A graph is always float32, and has no dropout. `with_clicks` decides whether it has the click layers.
EXCLUDED_OPTIONS = ("dtype", "drop_rate", "clicks")
# A model file stores a graph under one of these keys. Rename them if the graphs' inputs or outputs change.
STORED_GRAPH_KEYS = {False: "plain", True: "clicks"}
MAX_CACHE_BYTES = 64 * 2**20
GRAPH_FILE_PATTERN = f"*-*-{'[0-9a-f]' * 12}.onnx"  # The cache directory may hold other programs' files.
# The tag and length of ModelProto.doc_string, so that a graph with its checksum appended is still valid ONNX.
CHECKSUM_PREFIX = b"\x32\x40"
CHECKSUM_BYTES = len(CHECKSUM_PREFIX) + 64
_generated_graphs: dict[str, bytes | None] = {}  # By filename. Validation requests the graph at every epoch.
log = logging.getLogger(__name__)


def load_graph(trained: TrainedModel, *, with_clicks: bool = False) -> bytes | None:
    """Returns the serialized graph of `trained`, without weights. A corrupt cache entry is regenerated.

    Args:
        trained: The model.
        with_clicks: Whether the graph has a `click_maps` input.

    Returns:
        None if JAX must run the model. This includes every user-defined model, because changes to the code that
        it imports cannot be detected.

    Raises:
        UserError: If the graph must be generated, and JAX is not installed.
    """
    model_name = trained.config.model.name
    if not is_built_in(trained) or _is_modified_since_import():
        return None
    filename = compute_graph_filename(trained, with_clicks=with_clicks)
    cache_directory = settings.get_cache_directory()
    for directory in filter(None, (bundled.GRAPH_DIRECTORY, cache_directory)):
        if graph := read_graph(directory / filename):
            return graph
    # A stored graph may be from another release's code, so it is only the last resort.
    stored_graph = trained.graphs.get(STORED_GRAPH_KEYS[with_clicks])
    if stored_graph and not installation.has_full_install():
        return zlib.decompressobj().decompress(base64.b64decode(stored_graph), MAX_CACHE_BYTES)
    installation.require_full_install(
        f"This {model_name} model has no ONNX graph in its file, which --mode=export would add. Generating one"
    )
    if filename not in _generated_graphs:
        _generated_graphs[filename] = _try_generate_graph(trained, with_clicks=with_clicks)
    if (graph := _generated_graphs[filename]) and cache_directory:
        with contextlib.suppress(OSError):  # Without a writable cache, each process generates the graph.
            write_graph(cache_directory / filename, graph)
            settings.prune_cache(cache_directory.glob(GRAPH_FILE_PATTERN), max_bytes=MAX_CACHE_BYTES)
    return graph


def attach_graphs(trained: TrainedModel) -> TrainedModel:
    """Returns `trained` with the graphs that the package lacks, so that its model file predicts without JAX."""
    if not is_built_in(trained) or not installation.has_full_install():
        return trained
    graphs = {}
    for with_clicks in list_click_variants(trained):
        bundled_path = bundled.GRAPH_DIRECTORY / compute_graph_filename(trained, with_clicks=with_clicks)
        if not bundled_path.exists() and (graph := load_graph(trained, with_clicks=with_clicks)):
            graphs[STORED_GRAPH_KEYS[with_clicks]] = base64.b64encode(zlib.compress(graph)).decode()
    return dataclasses.replace(trained, graphs=graphs)


def is_built_in(trained: TrainedModel) -> bool:
    """Returns whether `trained` runs none of a user's code."""
    return trained.config.model.name in MODELS and not get_model_references(trained.config)


def list_click_variants(trained: TrainedModel) -> list[bool]:
    """Returns the `with_clicks` value of each graph that prediction with `trained` can need."""
    return [False, True] if accepts_clicks(trained.config.model) else [False]


def read_graph(path: Path) -> bytes | None:
    """Returns the graph that `write_graph` stored at `path`, or None if the file is unreadable or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    graph = content[:-CHECKSUM_BYTES]
    return graph if content[-CHECKSUM_BYTES:] == _encode_checksum(graph) else None


def write_graph(path: Path, graph: bytes) -> None:
    """Writes `graph` to `path` atomically, followed by its checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    filesystem.write_atomic(path, graph + _encode_checksum(graph))


def compute_graph_filename(trained: TrainedModel, *, with_clicks: bool = False) -> str:
    """Returns the cache key, which hashes the model's options, preprocessing, weight shapes and source code."""
    config, model_name = trained.config, trained.config.model.name
    options = {name: value for name, value in config.model.to_dict().items() if name not in EXCLUDED_OPTIONS}
    weights = trained.get_graph_weights(with_clicks=with_clicks)
    shapes = {path: (tensor.shape, str(tensor.dtype)) for path, tensor in weights.items()}
    sources = [path.read_text("utf-8") for path in list_source_files()]
    source_digest = hashlib.sha256("".join(sources).encode()).hexdigest()
    key = [options, config.preprocess.to_dict(), shapes, source_digest]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return f"{model_name}-{config.data.image_size}{'-clicks' if with_clicks else ''}-{digest[:12]}.onnx"


def list_source_files() -> list[Path]:
    paths = (path for each in SOURCE_PATTERNS for path in sorted(SOURCE_ROOT.glob(each), key=Path.as_posix))
    return [path for path in paths if path.name not in EXCLUDED_FILENAMES]


def _encode_checksum(graph: bytes) -> bytes:
    return CHECKSUM_PREFIX + hashlib.sha256(graph).hexdigest().encode()


def _try_generate_graph(trained: TrainedModel, *, with_clicks: bool) -> bytes | None:
    from mcan_jax.onnx import graph_generation  # Importing JAX takes longer than a prediction.

    try:
        weights = trained.get_graph_weights(with_clicks=with_clicks)
        return graph_generation.generate_graph(trained.to_float32().config, weights, with_clicks=with_clicks)
    except NotImplementedError as error:
        log.info(
            "Running %s in JAX, because it cannot be converted to ONNX. %s", trained.config.model.name, error
        )
        return None


def _is_modified_since_import() -> bool:
    """If true, a graph of the loaded code would be cached under the key of the modified code."""
    return any(IMPORTED_AT < path.stat().st_mtime < time.time() for path in list_source_files())
