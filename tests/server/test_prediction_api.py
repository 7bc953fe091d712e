"""`POST /predict`: its parameters, responses and documentation."""

import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mcan_jax.geometry.crops import CropOptions
from mcan_jax.prediction_store import csv_rows
from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.server.app import STATIC_DIRECTORY
from mcan_jax.server.prediction_api import create_prediction_app
from mcan_jax.server.prediction_schema import LesionResponse, PredictionResponse
from mcan_jax.server.review.app import PAGE_DIRECTORY
from tests.helpers.commands import get_exit_message, read_rows
from tests.helpers.fake_predictor import create_image, save_image
from tests.helpers.servers import (
    ServerClient,
    create_predictor,
    create_two_lesion_image,
    encode_png,
    run_server,
)

PNG = encode_png(create_image())
TWO_LESIONS = encode_png(create_two_lesion_image())


@pytest.fixture(scope="module")
def client():
    with run_server(create_prediction_app(create_predictor(clicks=True))) as client:
        yield client


def test_body_and_form_uploads_match_predict_mode(client, tmp_path):
    path = save_image(tmp_path / "mole.jpg")
    predict_all(create_predictor(), [path], tmp_path / "out", mm_per_pixel=0.1)
    (row,) = read_rows(tmp_path / "out/predictions.csv")
    del row["image_status"]

    result = client.post("/predict?mm_per_pixel=0.1", files={"any": ("mole.jpg", path.read_bytes())}).json()
    assert list(result) == [*(name for name in csv_rows.COLUMNS if name in row), "polygons", "lesions"]
    assert set(result) == set(PredictionResponse.model_fields) - {"crop"}
    expected = row | {"file": "mole.jpg", "scale_source": "argument", "crop_source": "none"}
    assert {name: str(result[name]).lower() for name in row} == expected
    assert result["polygons"] == create_predictor().predict(path).polygons

    curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert (
        client.post("/predict", data=path.read_bytes(), headers=curl_headers).json()["area"] == result["area"]
    )
    for options in ({"params": {"format": "png"}}, {"headers": {"Accept": "image/png"}}):
        png = client.post("/predict", data=path.read_bytes(), **options).content
        assert png == (tmp_path / "out/mole_segmentation.png").read_bytes()


def test_crop_matches_predict_mode(client, tmp_path):
    path, query = save_image(tmp_path / "mole.png"), "crop_margin=0.3&crop_size=40&crop_format=jpeg"
    predict_all(create_predictor(), [path], tmp_path / "out", crop=CropOptions(0.3, size=40, format="jpeg"))
    expected = (tmp_path / "out/mole_crop.jpg").read_bytes()
    result = client.post(f"/predict?{query}", data=path.read_bytes()).json()
    assert base64.b64decode(result["crop"]) == expected and result["crop_source"] == "lesion"
    response = client.post(f"/predict?format=crop&{query}", data=path.read_bytes())
    assert response.content == expected and response.headers["content-type"] == "image/jpeg"
    response = client.post("/predict?format=crop", data=encode_png(Image.new("RGB", (30, 20), "white")))
    assert response.headers["crop-source"] == "center"
    assert Image.open(io.BytesIO(response.content)).size == (20, 20)


@pytest.mark.parametrize("filename", ["../up.png", "/top.png", "..", "C:\\scans\\a.png"])
def test_any_filename_is_accepted_and_echoed(client, filename):
    assert client.post("/predict", files={"file": (filename, PNG)}).json()["file"] in (filename, "a.png")


def test_lesions_lists_every_lesion_largest_first(client):
    result = client.post("/predict?mm_per_pixel=0.5", data=TWO_LESIONS).json()
    large, small = result["lesions"]
    assert set(large) == set(LesionResponse.model_fields)
    assert (result["lesion_count"], large["in_mask"], small["in_mask"]) == (2, True, False)
    assert (large["diameter_mm"], large["polygons"]) == (result["diameter_mm"], result["polygons"])
    assert small["area_mm2"] == pytest.approx(60**2 * 0.5**2, rel=0.15)


@pytest.mark.parametrize(
    "query",
    ["point=310,210", "point=310.5,210,1&point=100,100,0", "box=260,160,360,260", "box=260,160,999,999"],
)
def test_prompt_selects_the_smaller_lesion(client, query):
    mask = np.asarray(
        Image.open(io.BytesIO(client.post(f"/predict?format=png&{query}", data=TWO_LESIONS).content))
    )
    assert mask[210, 310] and not mask[100, 100]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("mm_per_pixel=nan", "mm_per_pixel"),
        ("format=gif", "format"),
        ("crop_size=0", "size must be"),
        ("crop_margin=nan", "margin must be"),
        ("crop_format=gif", "png or jpeg"),
        ("format=png&crop_size=8", "format=crop"),
        ("mm_per_px=0.1", "Unknown query parameter 'mm_per_px'"),
        ("mm_per_pixel=0.1&mm_per_pixel=0.2", "'mm_per_pixel' is repeated"),
        ("box=1,1,9,9&box=2,2,9,9", "'box' is repeated"),
        ("point=5", "x,y or x,y,label"),
        ("point=", "x,y or x,y,label"),
        ("point=a,b", "x,y or x,y,label"),
        ("point=5,5,2", "label"),
        ("point=500,5", "outside"),
        ("point=nan,5", "point"),
        ("box=1,2,3", "left,top,right,bottom"),
        ("box=", "left,top,right,bottom"),
        ("box=50,50,10,10", "box"),
    ],
)
def test_invalid_parameter_returns_422(client, query, message):
    response = client.post(f"/predict?{query}", data=PNG)
    assert response.status_code == 422 and message in response.json()["detail"]


def test_point_returns_422_if_the_model_has_no_click_input():
    with run_server(create_prediction_app(create_predictor(clicks=False))) as client:
        response = client.post("/predict?point=5,5", data=PNG)
        assert response.status_code == 422 and "box" in response.json()["detail"]
        assert client.post("/predict?box=5,5,90,70", data=PNG).ok


def test_concurrent_clients_receive_their_own_masks(client):
    def is_mask_correct(seed):
        content = encode_png(create_image(seed))
        with ServerClient(client.port) as thread_client:
            mask = Image.open(io.BytesIO(thread_client.post("/predict?format=png", data=content).content))
        return np.array_equal(mask, predictor.predict(content).mask)

    predictor = create_predictor()
    with ThreadPoolExecutor(16) as executor:
        assert all(executor.map(is_mask_correct, range(64)))


@pytest.mark.parametrize(
    ("options", "status_code", "message"),
    [
        ({}, 400, "missing or empty"),
        ({"data": b"not an image"}, 422, "corrupt"),
        ({"data": PNG[:200]}, 422, "truncated"),
        ({"files": {"a": PNG, "b": PNG}}, 400, "one image"),
        ({"files": {"text": (None, "only text")}}, 400, "missing or empty"),
        ({"data": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 400, "form"),
    ],
)
def test_invalid_body_returns_its_cause_and_the_server_continues(client, options, status_code, message):
    response = client.post("/predict", **options)
    assert response.status_code == status_code and message in response.json()["detail"]
    assert client.post("/predict", data=PNG).ok


def test_openapi_describes_parameters_and_content_types(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert {parameter["name"] for parameter in operation["parameters"]} == {
        "format",
        "mm_per_pixel",
        "point",
        "box",
        *("crop_margin", "crop_square", "crop_size", "crop_format"),
    }
    assert set(operation["requestBody"]["content"]) == {"application/octet-stream", "multipart/form-data"}
    assert set(operation["responses"]["200"]["content"]) == {"application/json", "image/png", "image/jpeg"}


@pytest.mark.parametrize("directory", [STATIC_DIRECTORY, PAGE_DIRECTORY])
def test_static_files_have_no_external_url_or_inner_html(directory):
    paths = list(filter(Path.is_file, directory.rglob("*")))
    assert paths
    for path in paths:
        assert not re.search(r"https?://(?!www.w3.org/2000/svg)|innerHTML", path.read_text()), path


def test_port_in_use_exits_with_one_message(client, in_process):
    assert "Use another --port" in get_exit_message("--mode=serve", f"--port={client.port}")
