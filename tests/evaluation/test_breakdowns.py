"""Scores by a column of a user's table, and by the diagnoses that are published with a dataset."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest
from PIL import Image

import mcan_jax
from mcan_jax import DataError, UserError
from mcan_jax.evaluation import groups
from tests.helpers import sources
from tests.helpers.commands import get_exit_message, read_rows
from tfds_isic import downloads
from tfds_isic.builders import isic
from tfds_isic.metadata.diagnoses import download_diagnoses, find_diagnoses
from tfds_isic.metadata.image_tables import read_column

pytestmark = pytest.mark.usefixtures("in_process")
ISIC_2017 = (
    "image_id,melanoma,seborrheic_keratosis\nISIC_0000001,1.0,0.0\nISIC_0000002,0.0,1.0\nISIC_0000003,0.0,0.0\n"
)


def test_each_group_has_count_and_intervals_in_every_output():
    sources.write_flat_source(Path("data/test"), range(6))
    shutil.copytree("data/test/masks", "masks")
    Image.new("1", (40, 30)).save("masks/case0.png")
    Path("a:b.csv").write_text(
        "\ufeffStudy;\nFile name;Dx: first\n"
        "case0.png;Melanoma\ncase1;melanoma\ncase2;nevus\ncase3;Melanoma.\ncase4;NA"
    )
    config = mcan_jax.get_config("mcan:folder", {"data.source": "data", "data.image_size": 32})
    scores = mcan_jax.evaluate(config=config, predictions="masks", by=f"{Path.cwd()}/a:b.csv:dx: first")
    (group_summaries,) = scores.by.values()
    counts = {value: group["count"] for value, group in group_summaries.items()}
    assert counts == {"Melanoma": 3, "nevus": 1, "(unknown)": 1, "(not in the table)": 1}
    assert group_summaries["Melanoma"]["per_image"]["iou"] == pytest.approx(2 / 3)
    assert group_summaries["Melanoma"]["intervals"]["per_image"]["iou"][1] == 1
    for text in (str(scores), scores._repr_html_(), (scores.folder / "report.html").read_text()):
        assert "Melanoma, 3 images" in text and "no row for 1 of these images (case5)" in text
    assert read_rows(scores.folder / "per_image.csv")[2]["by_dx: first"] == "nevus"
    assert not any(str(Path.cwd()).encode() in path.read_bytes() for path in scores.folder.iterdir())

    Path("other.csv").write_text("id,dx\nsomething,else\n")
    command = ["--config=mcan:folder", "--config.data.source=data", "--config.data.image_size=32"]
    command += ["--mode=eval", "--predictions=masks"]
    assert "no row for any of the scored images" in get_exit_message(*command, "--by=other.csv:dx")
    assert "No published table" in get_exit_message(*command, "--by=diagnosis")


def test_column_spec_accepts_drive_letter(monkeypatch):
    monkeypatch.setattr(Path, "is_file", lambda path: str(path) == r"C:\data\table.csv")
    assert groups.parse_column_spec(r"C:\data\table.csv:dx") == (Path(r"C:\data\table.csv"), "dx")
    for text, message in {
        r"C:\data\table.csv": "FILE:COLUMN",
        r"C:\other.csv:dx": r"no file C:\\other.csv\.",
    }.items():
        with pytest.raises(UserError, match=message):
            groups.parse_column_spec(text)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"id;sex;age\na;f;3\n", "no column 'dx'. Choose from: id, sex, age"),
        (b"a,nevus\n", "needs a header"),
        (b"id,dx\na,nevus\na.jpg,melanoma\n", "gives a more than one 'dx'"),
        (b"id,dx,dx\na,nevus,melanoma\n", "several columns"),
        (b'id,dx\na,"' + b"x" * 200_000, "line 2 has a stray quote"),
    ],
    ids=range(5),
)
def test_ambiguous_table_is_rejected(table, message):
    Path("table.csv").write_bytes(table)
    with pytest.raises(DataError, match=message):
        read_column(Path("table.csv"), "dx", ["a"])


def test_many_values_are_merged_into_few_groups():
    ids = [f"case{number}" for number in range(4000)]
    numeric_groups = groups.group_by_value({id: f"{number},5" for number, id in enumerate(ids)}, ids)
    assert (
        list(numeric_groups)[::3] == ["0,5 to 999,5", "3000,5 to 3999,5"]
        and len(numeric_groups["0,5 to 999,5"]) == 1000
    )
    text_groups = groups.group_by_value({id: id for id in ids} | dict.fromkeys(ids[:9], "frequent"), ids)
    assert len(text_groups) == groups.MAX_GROUPS and len(text_groups["frequent"]) == 9
    assert sorted(id for group_ids in text_groups.values() for id in group_ids) == sorted(ids)
    assert list(groups.group_by_value({"a": "10", "b": "9", "c": "-1"}, "abc")) == ["-1", "9", "10"]


def test_ph2_diagnoses_are_used_by_default():
    directory = sources.write_ph2(Path(), [1, 2, 3])
    (directory / "PH2_dataset.txt").write_text(
        "||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Streaks ||  Colors ||\r\n"
        "|| IMD001 ||                        ||                  0 ||         0 |       A ||       4 ||\r\n"
        "|| IMD002 ||        Lentigo Maligna ||                  2 ||         2 |       P || 3  4  5 ||\r\n"
        "|| IMD003 ||                        ||                  2 ||         1 |       A ||       3 ||\r\n"
        "\r\nLegends for Clinical Diagnosis:\r\n   0 - Common Nevus;\r\n"
    )
    Path("masks").mkdir()
    for path in directory.rglob("*_lesion.bmp"):
        shutil.copy(path, "masks")
    fields = {"data.source": str(directory / "PH2 Dataset images"), "data.image_size": 32}
    scores = mcan_jax.evaluate(config=mcan_jax.get_config("mcan:ph2", fields), predictions="masks", split="all")
    ids_by_diagnosis = {value: group["ids"] for value, group in scores.by["diagnosis"].items()}
    assert ids_by_diagnosis == {"common nevus": ["IMD001"], "melanoma": ["IMD002", "IMD003"]}
    assert read_column(directory / "PH2_dataset.txt", "streaks", ["IMD002"]) == {"IMD002": "P"}


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("ISIC-2017_Test_v2_Part3_GroundTruth.csv", ISIC_2017, ["melanoma", "seborrheic keratosis", "nevus"]),
        (
            "ISBI2016_ISIC_Part3_Test_GroundTruth.csv",
            "ISIC_0000001,0.0\nISIC_0000002,1.0",
            ["benign", "malignant"],
        ),
        ("ISBI2016_ISIC_Part3_Training_GroundTruth.csv", "ISIC_0000001,malignant\n", ["malignant"]),
        (
            "HAM10000_metadata.tab",
            'lesion_id\timage_id\tdx\tdx_type\n"L"\t"ISIC_0000001"\t"nv"\t"x"\n',
            ["nevus"],
        ),
    ],
)
def test_published_diagnosis_tables_are_parsed(name, table, expected):
    Path("data/labels").mkdir(parents=True)
    Path("data/labels", name).write_text(table)
    ids = [f"ISIC_000000{number}" for number in (1, 2, 3)]
    assert find_diagnoses(ids, [Path("data")]) == dict(zip(ids, expected, strict=False))


def test_isic_tables_are_downloaded_on_request_and_invalid_response_is_discarded(monkeypatch):
    server_root = Path("server_root/2017").resolve()
    server_root.mkdir(parents=True)
    for split, table in {"Training": ISIC_2017, "Validation": ISIC_2017, "Test_v2": "<html>"}.items():
        (server_root / f"ISIC-2017_{split}_Part3_GroundTruth.csv").write_text(table)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=server_root.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(DataError, match="could not be downloaded"):
            download_diagnoses(
                "isic2017", [Path("tfds/downloads/manual")], output_directory=Path("tfds/downloads/manual")
            )
        assert len(list(Path("tfds/downloads/manual").iterdir())) == 2

        (server_root / "ISIC-2017_Test_v2_Part3_GroundTruth.csv").write_text(
            ISIC_2017.replace("0000003", "0000004")
        )
        sources.write_isic(Path("isic"), isic.ARCHIVES_2017, {"test": [4]})
        config = mcan_jax.get_config("mcan:isic2017_paper", {"data.source": "isic", "data.image_size": 32})
        masks = "isic/ISIC-2017_Test_v2_Part1_GroundTruth"
        scores = mcan_jax.evaluate(config=config, predictions=masks, by="diagnosis")
        server.shutdown()
    assert scores.by["diagnosis"]["nevus"]["data"].startswith("ISIC 2017 (7:3 protocol), test, diagnosis nevus")


def test_stray_quote_does_not_hide_later_rows():
    sources.write_flat_source(Path("data/test"), range(4))
    config = mcan_jax.get_config("mcan:folder", {"data.source": "data", "data.image_size": 32})
    Path("table.csv").write_text('id,dx\ncase0,nevus\ncase1,"nevus\ncase2,melanoma\ncase3,melanoma\n')
    with pytest.raises(DataError, match=r"table\.csv.* line 3 "):
        mcan_jax.evaluate(config=config, predictions="data/test/masks", by="table.csv:dx")
    Path("table.csv").write_text('id,dx\ncase0,nevus\ncase1,1" scar\ncase2,melanoma\ncase3,melanoma\n')
    result = mcan_jax.evaluate(config=config, predictions="data/test/masks", by="table.csv:dx")
    counts = {value: group["count"] for value, group in result.by["dx"].items()}
    assert counts == {'1" scar': 1, "melanoma": 2, "nevus": 1}
