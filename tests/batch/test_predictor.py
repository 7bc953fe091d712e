import io
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import mcan_jax
from mcan_jax import bundled
from mcan_jax.batch import predictor as predictor_module
from mcan_jax.prediction_store.bulk_prediction import predict_all
from tests.helpers.commands import read_rows


@pytest.fixture(scope="module")
def predictor():
    return mcan_jax.BatchPredictor()


def test_columns_equal_the_files_and_cells_of_predict(images, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(images[0])
    crop = mcan_jax.CropOptions(size=32, format="jpeg")
    options = {"save": "overlays,probability", "crop": crop, "mm_per_pixel": 0.1}
    predict_all(mcan_jax.load(), [path], tmp_path / "predictions", **options)

    result = mcan_jax.BatchPredictor(**options)({"image": [str(path)]})

    (expected_row,) = read_rows(tmp_path / "predictions/predictions.csv")
    assert list(result) == ["image", *expected_row, "crop", "overlay", "probability", "error"]
    suffixes = {"mask": "segmentation.png", "crop": "crop.jpg", "overlay": "overlay.png"}
    for name, suffix in (suffixes | {"probability": "probability.png"}).items():
        assert result[name] == [(tmp_path / f"predictions/a_{suffix}").read_bytes()]
    for name in expected_row.keys() - {"mask"}:
        assert str(result[name][0]).lower() == expected_row[name].lower(), name
        assert type(result[name][0]) is result[name].value_type, name


def test_every_image_type_gives_the_same_mask(predictor, images, tmp_path):
    image = Image.open(io.BytesIO(images[0]))
    image.save(path := tmp_path / "a.png")
    content, array = path.read_bytes(), np.asarray(image)
    rows = [{"bytes": content, "path": "b.png"}, {"bytes": None, "path": str(path)}]

    result = predictor({"image": [content, path, *rows, image, array, array.tolist()]})

    assert result["error"] == [None] * 7
    assert len(set(result["mask"])) == 1
    assert result["file"] == [None, str(path), "b.png", str(path), None, None, None]


def test_unreadable_images_give_error_rows(predictor, images, expected_masks, tmp_path):
    values = [b"text", images[1][:300], str(tmp_path / "missing.jpg"), None, float("nan"), 5, [[1], [1, 2]]]
    batch = {"id": list(range(8)), "image": [*values, images[0]]}

    result = predictor(batch)

    assert list(batch) == ["id", "image"]
    assert result["id"] == batch["id"]
    assert [bool(error) for error in result["error"]] == [True] * 7 + [False]
    assert result["status"] == ["unreadable"] * 7 + ["predicted"]
    assert result["mask"] == [None] * 7 + expected_masks[:1]
    assert "missing.jpg" in result["error"][2]
    assert result["image_status"][2] == "missing"


def test_empty_mask_gives_the_center_crop():
    predictor = mcan_jax.BatchPredictor(
        crop=mcan_jax.CropOptions(size=16), overrides={"predict.threshold": 0.999}
    )
    result = predictor({"image": np.full((1, 40, 60, 3), 200, np.uint8)})
    assert (result["area"], result["crop_source"]) == ([0], ["center"])
    assert Image.open(io.BytesIO(result["crop"][0])).size == (16, 16)


def test_input_columns_are_never_replaced(predictor, images, expected_masks):
    result = predictor({"image": images[:1], "mask": ["truth"], "width": [1], "predicted_width": [2]})
    assert (result["mask"], result["predicted_mask"]) == (["truth"], expected_masks[:1])
    assert (result["predicted_width"], result["predicted_predicted_width"]) == ([2], [160])


def test_pickled_copies_load_the_model_once_and_need_no_model_file(images, tmp_path, monkeypatch):
    path = shutil.copy(bundled.BUNDLED_MODELS["bundled"], tmp_path / "model.safetensors")
    pickled = pickle.dumps(mcan_jax.BatchPredictor(path, overrides={"predict.level": 0.25}))
    path.unlink()
    loaded_models, create_predictor = [], predictor_module.Predictor
    monkeypatch.setattr(
        predictor_module, "Predictor", lambda models: loaded_models.extend(models) or create_predictor(models)
    )

    masks = [pickle.loads(pickled)({"image": images[:1]})["mask"][0] for _ in range(2)]

    assert len(loaded_models) == 1
    (expected,) = mcan_jax.load("bundled", overrides={"predict.level": 0.25}).predict_many(images[:1])
    assert masks == [expected.encode_mask()] * 2
    assert len(pickle.dumps(mcan_jax.BatchPredictor())) < 2000


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({}, {"photo": []}, "no column 'image'.* one of: photo"),
        ({}, {"image": b"one row"}, "batched=True"),
        ({}, [b""], "must be a mapping"),
        ({"save": "coco"}, None, "no column for coco"),
        ({"mm_per_pixel": -1}, None, "above 0"),
        ({"model": "missing"}, None, "no model at"),
    ],
)
def test_invalid_arguments_name_the_remedy(options, batch, message):
    with pytest.raises(mcan_jax.UserError, match=message):
        mcan_jax.BatchPredictor(**options)(batch)


def test_dict_batch_imports_no_table_library_or_jax(images):
    script = """
import sys, mcan_jax
assert mcan_jax.BatchPredictor(save="crops")({"image": [sys.stdin.buffer.read()]})["error"] == [None]
assert not {"jax", "tensorflow_datasets", "ray", "pyarrow", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], input=images[0], check=True)


def test_pandas_partitions_keep_their_index_and_have_one_schema(predictor, images, expected_masks):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"image": [images[0], pandas.NA, b"text"], "label": [1, 0, 1]}, index=[9, 4, 4])

    result = predictor(frame)

    pandas.testing.assert_frame_equal(result[["image", "label"]], frame)
    assert result["mask"][9] == expected_masks[0]
    assert result["error"].isna().tolist() == [True, False, False]
    for partition in (frame.iloc[:0], frame.iloc[:1], frame.iloc[1:]):  # Dask requires equal types.
        assert predictor(partition).dtypes.equals(result.dtypes)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:os.fork:RuntimeWarning")
@pytest.mark.parametrize("process_count", [None, 2])
def test_datasets_map(datasets, predictor, images, expected_masks, process_count):
    contents = [b"text", *images[:2], b"text"]  # Either process starts with a batch that has only nulls.
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["nevus", "melanoma"]))
    rows = {"image": [{"bytes": content, "path": "a.jpg"} for content in contents], "label": [0, 1, 0, 1]}
    dataset = datasets.Dataset.from_dict(rows, features)

    result = dataset.map(predictor, batched=True, batch_size=1, writer_batch_size=1, num_proc=process_count)

    assert list(result["mask"]) == [None, *expected_masks[:2], None]
    assert [bool(error) for error in result["error"]] == [True, False, False, True]
    assert result.data["image"].equals(dataset.data["image"])
    assert {name: result.features[name] for name in features} == features


def test_datasets_fingerprint_depends_on_the_settings(datasets):
    compute_hash = datasets.fingerprint.Hasher.hash
    hashes = [
        compute_hash(mcan_jax.BatchPredictor("bundled", overrides={"predict.level": x})) for x in (0, 0, 1)
    ]
    assert hashes[0] == hashes[1] != hashes[2]
