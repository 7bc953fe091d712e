"""Evaluation of any tool's masks, its report, and comparisons."""

import html.parser
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mcan_jax
from mcan_jax import cli
from tests.helpers import sources
from tests.helpers.commands import get_exit_message, read_metrics, read_rows
from tests.helpers.fake_predictor import FakePredictor
from tfds_isic.builders import isic, pad_ufes

pytestmark = pytest.mark.usefixtures("in_process")
DATA_FLAGS = ("--config=mcan:folder", "--config.data.source=data")


def write_predictions(directory, source="data/test", shift=0):
    """Writes the ground truth of `source`, shifted horizontally by `shift` pixels."""
    Path(directory).mkdir(parents=True)
    for path in Path(source, "masks").iterdir():
        Image.fromarray(np.roll(Image.open(path), shift, 1)).save(f"{directory}/{path.stem}_segmentation.png")
    return directory


def evaluate_masks(predictions, output, *flags):
    cli.main([*DATA_FLAGS, "--mode=eval", f"--predictions={predictions}", f"--output={output}", *flags])
    return read_metrics(output)


@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("is_real", [False, True])
def test_scores_match_isic_challenge_scorer(is_real, request):
    challenge = pytest.importorskip("isic_challenge_scoring.segmentation")
    if is_real:
        sample = request.getfixturevalue("assets") / "data/isic2017_native_sample"
    else:
        sample = sources.write_isic(Path("isic"), isic.ARCHIVES_2017, {"test": range(5)})
    input_flags = [f"--input={directory}" for directory in sample.glob("*_Data")]
    cli.main(["--mode=predict", *input_flags])
    for flag in ("--predictions=predictions", "--model=bundled-large"):
        data = ["--config=mcan:isic2017", f"--config.data.source={sample}"]
        cli.main([*data, "--mode=eval", "--split=all", flag, f"--output={flag[2]}"])
    actual_tables = [
        {row["id"]: row for row in read_rows(Path(directory, "per_image.csv"))} for directory in "pm"
    ]

    names = {"jaccard": "iou", "threshold_jaccard": "thresholded_jaccard"}
    for ground_truth_directory in sample.glob("*GroundTruth"):
        for pair in challenge.iter_image_pairs(ground_truth_directory, Path("predictions")):
            expected = challenge.SegmentationScore([pair]).macro_average.to_dict()
            for row in (
                table.pop(pair.truth_file.stem.removesuffix("_segmentation")) for table in actual_tables
            ):
                actual = {name: float(row[names.get(name, name)]) for name in expected}
                assert len(actual) == 6 and actual == pytest.approx(expected, abs=1e-6)
    assert actual_tables == [{}, {}]
    # The bundled model was trained on small, recompressed copies of these originals.
    assert set(read_metrics("m")["overlap"]) >= {path.stem for path in sample.glob("*Training_Data/*.jpg")}


def test_empty_prediction_fails_and_pooling_weights_large_lesions():
    sources.write_flat_source(Path("data/test"), [1, 2])
    small = np.zeros((30, 40), bool)
    small[10:14, 10:14] = True
    Image.fromarray(small).save("data/test/masks/case2.png")
    Image.new("1", (40, 30)).save(f"{write_predictions('masks')}/case2_segmentation.png")
    result = evaluate_masks("masks", "scores")
    assert [result["per_image"][name] for name in ("iou", "failed", "hd95", "boundary_f")] == [0.5] * 4
    assert result["pooled"]["iou"] == pytest.approx(130 / 146, abs=0.02)
    assert result["intervals"]["per_image"]["iou"] == [0, 1] and result["overlap"] is None


def test_missing_duplicate_and_misshapen_predictions_are_rejected():
    sources.write_flat_source(Path("data/test"), range(4))
    command = [*DATA_FLAGS, "--mode=eval", f"--predictions={write_predictions('masks')}"]
    for (width, height), cause in {(30, 40): "transposed", (15, 20): "rotated", (40, 20): "cropped"}.items():
        Image.new("1", (width, height)).save("masks/case3_segmentation.png")
        message = get_exit_message(*command)
        assert f"is {width}×{height}, but the ground truth is 40×30" in message and cause in message
    Path("masks/case0_segmentation.png").rename("masks/case1.png")
    assert "case0 has no mask" in get_exit_message(*command) and "have the same id" in get_exit_message(
        *command
    )
    assert not Path("runs").exists()


@pytest.mark.parametrize("size", [(512, 512), (160, 120)])
def test_resized_predictions_are_scored_and_reported(size, capsys):
    sources.write_flat_source(Path("data/test"), range(2))
    sources.write_pair(Path("data/test/images/tall.png"), Path("data/test/masks/tall.png"), 2, shape=(40, 30))
    for path in Path(write_predictions("masks")).iterdir():
        Image.open(path).resize(size, Image.Resampling.NEAREST).save(path)
    result, text = evaluate_masks("masks", "scores"), f"{size[0]}×{size[1]}"
    assert result["per_image"]["iou"] == 1 and result["resized_predictions"] == {"count": 3, "from": {text: 3}}
    for output in (capsys.readouterr().out, ParsedPage("scores/report.html").text):
        assert f"3 of the 3 predictions were resized from {text}" in output


def test_empty_masks_are_counted_and_named_in_the_worst_cases(capsys):
    sources.write_flat_source(Path("data/test"), range(3))
    path = min(Path(write_predictions("masks")).iterdir())
    Image.new("L", Image.open(path).size).save(path)
    image_id = path.stem.removesuffix("_segmentation")
    assert evaluate_masks("masks", "scores")["empty_masks"] == [image_id]
    page_text = ParsedPage("scores/report.html").text
    for output in (capsys.readouterr().out, page_text):
        assert f"empty for 1 of these images ({image_id}), of which 1 had a lesion" in output
    assert page_text.count(", the predicted mask is empty") == 1
    assert f"{image_id}: IoU 0.000, the predicted mask is empty" in page_text


def test_transposed_predictions_are_rejected_at_any_size():
    sources.write_flat_source(Path("data/test"), range(3))
    for path in Path(write_predictions("masks")).iterdir():
        Image.open(path).transpose(Image.Transpose.TRANSPOSE).resize((90, 120)).save(path)
    assert "transposed or rotated" in get_exit_message(*DATA_FLAGS, "--mode=eval", "--predictions=masks")


def test_saved_masks_do_not_overwrite_ground_truth():
    sources.write_flat_source(Path("data/test"), range(2))
    command = [*DATA_FLAGS, "--mode=eval", f"--predictions={write_predictions('masks')}", "--output=data/test"]
    assert "Cannot overwrite" in get_exit_message(*command, "--save=masks")
    assert "only masks, not crops" in get_exit_message(*command, "--save=crops")
    assert len(list(Path("data/test/masks").iterdir())) == 2


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_user_text_is_escaped_in_every_output():
    names = ["<script>", "=1+1", '"><b x_$^$|%']
    for number, name in enumerate(names):
        sources.write_pair(Path(f"data/test/images/{name}.jpg"), Path(f"data/test/masks/{name}.png"), number)
    Path("table.csv").write_text("id,<i>\n<script>,<u>\n=1+1,=2+2\n")
    evaluate_masks(write_predictions("masks"), names[0], "--save=masks", "--by=table.csv:<i>")
    page = ParsedPage(f"{names[0]}/report.html")
    assert not {"i", "u"} & dict(page.tags).keys()
    assert read_rows(Path(names[0], "per_image.csv"))[2]["by_<i>"] == "'=2+2"
    assert all(name in page.text for name in names) and "script" not in dict(page.tags)
    assert all(attributes["src"].startswith("data:") for tag, attributes in page.tags if tag == "img")
    assert [row["id"] for row in read_rows(Path(names[0], "per_image.csv"))] == [names[2], "<script>", "'=1+1"]

    for name in names[1:]:
        shutil.copytree(names[0], name)
    cli.main(["--mode=compare", *(f"--input={name}" for name in names), "--output=all"])
    assert [row["name"] for row in read_rows(Path("all/comparison.csv"))] == ["<script>", "'=1+1", names[2]]
    assert Path("all/comparison_cases.pdf").exists()  # As a formula, $^$ could not be drawn.
    latex, markdown = (Path(f"all/comparison.{suffix}").read_text() for suffix in ("tex", "md"))
    assert r"\textless{}script\textgreater{} &" in latex and r"x\_\$\textasciicircum{}\$\textbar{}\% &" in latex
    assert "<" not in markdown and r"x\_\$^\$\|%" in markdown


def test_comparison_pairs_images_and_rejects_mismatches():
    sources.write_flat_source(Path("data/test"), range(6))
    first, second = (
        evaluate_masks(write_predictions(f"masks{shift}", shift=shift), f"e{shift}") for shift in (1, 3)
    )
    cli.main(["--mode=compare", "--input=e1", "--input=e3", "--output=both"])
    _, row = read_rows(Path("both/comparison.csv"))
    assert float(row["iou"]) == pytest.approx(second["per_image"]["iou"]) == 10 / 16
    # The difference is the same for every image, so the paired interval has zero width.
    for suffix in ("", "_low", "_high"):
        assert float(row[f"iou_difference{suffix}"]) == pytest.approx(10 / 16 - first["per_image"]["iou"])
    assert Image.open("both/comparison.png").width > 1000

    sources.write_pair(Path("data/test/images/case0.png"), Path("data/test/masks/case0.png"), 50)
    evaluate_masks("masks1", "other")
    assert "different images or ground truth, such as case0" in get_exit_message(
        "--mode=compare", "--input=e1", "--input=other"
    )
    assert "at least two evaluations" in get_exit_message("--mode=compare", "--input=e1")


def test_directory_of_evaluations_merges_folds_but_not_methods():
    sources.write_flat_source(Path("data"), range(8))
    for fold, shift in ((1, 0), (2, 3)):
        flags = "--config.data.folds=2", f"--config.data.fold={fold}"
        evaluate_masks(write_predictions(f"masks{fold}", "data", shift), f"folds/{fold}", *flags)
    cli.main(["--mode=compare", "--input=folds", "--output=joined"])
    (row,) = read_rows(Path("joined/comparison.csv"))
    assert (row["data"], row["runs"], float(row["iou"])) == ("data, 2 folds, 8 images", "2", (1 + 10 / 16) / 2)
    shutil.copytree("folds/1", "folds/2", dirs_exist_ok=True)
    assert "not the seeds or folds of one method" in get_exit_message("--mode=compare", "--input=folds")


def test_unsupported_prediction_format_is_named():
    sources.write_flat_source(Path("data/test"), range(2))
    Path("results").mkdir()
    Path("results/segm.json").write_text(
        '[{"image_id": 1, "category_id": 1, "score": 0.9, "segmentation": {"size": [30, 40], "counts": "0"}}]'
    )
    for path in ("results", "results/segm.json"):
        assert "COCO result" in get_exit_message(*DATA_FLAGS, "--mode=eval", f"--predictions={path}")


def test_every_result_on_pad_ufes_polygons_says_model_labelled():
    for directory in ("pad/imgs_part_1", "masks"):
        Path(directory).mkdir(parents=True)
    for number, id in enumerate(sorted(pad_ufes.load_polygons())[:12]):
        sources.write_pair(Path(f"pad/imgs_part_1/{id}.png"), Path(f"masks/{id}.png"), number)
    config = mcan_jax.get_config("mcan:pad_ufes", {"data.source": "pad", "data.image_size": 32})
    result = mcan_jax.evaluate(config=config, predictions="masks", split="all")
    comparison = mcan_jax.compare({"a": result, "b": result})
    texts = [
        *str(result).splitlines()[2:6],
        result._repr_html_(),
        ParsedPage(result.folder / "report.html").text,
        *(row["data"] for row in (result.summary, *result.images, *comparison.rows)),
        *(table.caption for table in comparison.tables),
    ]
    assert all("model-labelled" in text for text in texts)


def test_prediction_directory_as_source_uses_only_reviewed_masks():
    sources.write_flat_source(Path("data"), range(5))
    for path in sorted(Path("data/images").iterdir()):
        FakePredictor().predict(path).save("reviewed")
    directory = mcan_jax.PredictionDirectory(Path("reviewed"))
    for name in ("case0", "case1", "case2"):
        mask = np.asarray(Image.open(f"data/masks/{name}.png").convert("L")) > 0
        checksum = directory.get_record(name).mask_checksum
        directory.correct(name, np.roll(mask, 3, 1), expected_checksum=checksum)
    config = mcan_jax.get_config("mcan:folder", {"data.source": "reviewed", "data.image_size": 32})
    assert sum(mcan_jax.prepare(config).counts.values()) == 3
    result = mcan_jax.evaluate(config=config, predictions="data/masks", split="all")
    assert {row["id"]: row["iou"] for row in result.images} == {f"case{index}": 10 / 16 for index in range(3)}
