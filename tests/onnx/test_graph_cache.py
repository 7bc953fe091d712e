"""The cache of generated graphs: its key, its size limit, and recovery from corrupt entries."""

import dataclasses
import os
import sys
from pathlib import Path

import jax
import onnx
import pytest

import mcan_jax
from mcan_jax import bundled, ops
from mcan_jax.inference.jax_engine import JaxEngine
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.onnx import bundled_graphs, graph_cache, graph_generation, onnx_runtime, op_implementations
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.sources import read_model
from tests.helpers.random_models import MODEL_VARIANTS, create_random_model

SOURCE_DIRECTORIES = tuple(
    str(Path(__file__).parents[2] / name) for name in ("mcan_jax", "lesion_io", "tfds_isic")
)
# Their code runs during generation, but only to import the model's class, and to pass it the hashed options.
UNHASHED_FILENAMES = {"dictionaries.py", "fields.py", "user_code.py"}


def create_mcan(overrides):
    return TrainedModel.from_config(mcan_jax.get_config("mcan", overrides), read_model("bundled").variables)


@pytest.fixture
def model():
    """A model that has no bundled graph."""
    return create_mcan({"data.image_size": 64})


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_cache, "_generated_graphs", {})
    return tmp_path / "cache"


@pytest.fixture
def fake_graph(monkeypatch):
    graph = bytes(range(250)) * 4
    monkeypatch.setattr(graph_generation, "generate_graph", lambda *args, **kwargs: graph)
    return graph


def test_bundled_graphs_are_up_to_date():
    paths = set(bundled.GRAPH_DIRECTORY.iterdir())
    assert paths == set(bundled_graphs.list_bundled_graphs()), "A model's code has changed. Run: make graphs"
    assert all(map(graph_cache.read_graph, paths))


@pytest.mark.parametrize(
    "overrides", [{"data.image_size": 160}, {"model.soft_gate": True}, {"preprocess.balance": "grey_world"}]
)
def test_key_depends_on_the_config(overrides):
    assert graph_cache.compute_graph_filename(create_mcan(overrides)) != graph_cache.compute_graph_filename(
        create_mcan({})
    )


def test_model_without_click_layers_shares_the_graph_without_clicks():
    model = read_model("bundled-large")
    params = {name: value for name, value in model.variables["params"].items() if name != "prompt"}
    stripped = dataclasses.replace(model.to_float32(), variables=model.variables | {"params": params})
    with stripped.config.unlocked():
        del stripped.config.model["clicks"]  # As in the files of release 0.3.0.
    assert graph_cache.compute_graph_filename(stripped) == graph_cache.compute_graph_filename(model)


def test_graph_cannot_read_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local.bin").write_bytes(bytes(4000))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> test (int64[1] x) => (float[1] y) { y = Gather(weight, x) }'
    )
    weight = model.graph.initializer.add(name="weight", dims=[1000], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="local.bin")
    with pytest.raises(Exception, match=r"local\.bin"):
        onnx_runtime.create_session(
            model.SerializeToString(), onnx_runtime.create_session_options(thread_count=1)
        )


def test_key_depends_on_every_source_file(model, monkeypatch):
    read_text, paths = Path.read_text, graph_cache.list_source_files()
    filenames = {graph_cache.compute_graph_filename(model)}
    for edited_path in paths:

        def read_edited_text(path, encoding, edited_path=edited_path):
            return read_text(path, encoding) + ("pass" if path == edited_path else "")

        monkeypatch.setattr(Path, "read_text", read_edited_text)
        filenames.add(graph_cache.compute_graph_filename(model))
    assert len(filenames) == len(paths) + 1


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mcan_96", "mobile_unet", "attention_unet", "lcaunet"])
def test_key_covers_every_file_that_runs_during_generation(variant):
    model = create_random_model(mcan_jax.get_config(*MODEL_VARIANTS[variant])).to_float32()
    weights, executed_files = model.get_tensors(), set()
    jax.clear_caches()  # A cached trace would skip the code of a jitted function.
    sys.setprofile(lambda frame, event, _: executed_files.add(frame.f_code.co_filename))
    try:
        graph_generation.generate_graph(
            model.config, weights, with_clicks=model.config.model.get("clicks", False)
        )
    finally:
        sys.setprofile(None)
    source_files = {Path(name) for name in executed_files if name.startswith(SOURCE_DIRECTORIES)}
    assert len(source_files) > 10
    unhashed_files = source_files - set(graph_cache.list_source_files())
    assert {path.name for path in unhashed_files} <= UNHASHED_FILENAMES


def test_generated_graph_is_cached_as_valid_onnx(model, cache_directory, monkeypatch):
    graph = graph_cache.load_graph(model)
    (path,) = cache_directory.iterdir()
    assert path.name == graph_cache.compute_graph_filename(model)
    assert onnx.load_from_string(path.read_bytes()).graph == onnx.load_from_string(graph).graph
    graph_cache._generated_graphs.clear()
    monkeypatch.delattr(graph_generation, "generate_graph")
    assert graph_cache.load_graph(model) == graph


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:500], lambda data: data[:-1], lambda data: b"\xff" + data[1:]],
    ids=["empty", "truncated", "truncated_checksum", "modified"],
)
def test_corrupt_graph_is_regenerated(corrupt, model, cache_directory, fake_graph):
    graph_cache.load_graph(model)
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    graph_cache._generated_graphs.clear()
    assert graph_cache.load_graph(model) == fake_graph
    assert graph_cache.read_graph(path) == fake_graph


def test_cache_evicts_graphs_in_lru_order(model, cache_directory, fake_graph, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_CACHE_BYTES", 2500)
    cache_directory.mkdir()
    names = ["model.onnx", "mcan-32-000000000000.onnx", "mcan-48-000000000000.onnx"]
    for timestamp, name in enumerate(names):
        (cache_directory / name).write_bytes(fake_graph)
        os.utime(cache_directory / name, (timestamp, timestamp))
    graph_cache.load_graph(model)
    expected = {names[0], names[2], graph_cache.compute_graph_filename(model)}
    assert {path.name for path in cache_directory.iterdir()} == expected


def test_unwritable_cache_is_ignored(model, cache_directory, fake_graph):
    cache_directory.touch()
    assert graph_cache.load_graph(model) == fake_graph


def test_source_modified_after_import_gives_no_graph(model, cache_directory, monkeypatch):
    monkeypatch.setattr(graph_cache, "IMPORTED_AT", -1)
    assert graph_cache.load_graph(model) is None
    assert not cache_directory.exists()


def test_unsupported_primitive_falls_back_to_jax(model, cache_directory, monkeypatch):
    monkeypatch.setitem(op_implementations.ONNX_IMPLEMENTATIONS, ops.gelu, jax.numpy.sin)
    assert isinstance(Segmenter(model)._engine, JaxEngine)
