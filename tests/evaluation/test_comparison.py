"""Comparison tables and figures, with the ensembles and saved masks that they use."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image
from scipy import stats

import mcan_jax
from lesion_io import tables
from mcan_jax import UserError, cli
from mcan_jax.evaluation import statistics
from mcan_jax.evaluation.metrics import METRIC_HEADINGS
from mcan_jax.evaluation.summary import METRICS_FILE, PER_IMAGE_FILE
from mcan_jax.report import charts
from tests.helpers import sources
from tests.helpers.commands import get_exit_message, read_metrics, read_rows
from tests.helpers.threshold_model import ThresholdModel

pytestmark = pytest.mark.usefixtures("in_process")


def write_evaluation(directory, ious, data="first, test", **fields):
    """Writes an evaluation in the format of release 0.2.0, in which every metric equals the IoU."""
    scores = dict.fromkeys(METRIC_HEADINGS, float(np.mean(ious)))
    Path(directory).mkdir(parents=True)
    content = {
        "data": f"{data}, {len(ious)} images",
        "split": data.rpartition(", ")[2],
        "folds": 0,
        "image_size": 32,
        "count": len(ious),
        "per_image": scores,
        "pooled": dict(list(scores.items())[:5]),
        "overlap": None,
        "overlap_is_complete": False,
        "model": {"run": "masks"},
    }
    tables.write_json(Path(directory, METRICS_FILE), content | fields)
    images = [
        {"id": f"{data[0]}{number}", **dict.fromkeys(METRIC_HEADINGS, iou), "truth_checksum": "0"}
        for number, iou in enumerate(ious)
    ]
    tables.write_csv(Path(directory, PER_IMAGE_FILE), images)
    return directory


@pytest.fixture
def captured_figures(monkeypatch):
    """Collects the figures instead of encoding them."""
    figures = []
    monkeypatch.setattr(charts, "encode_figure", lambda figure, *_, **__: figures.append(figure) or b"")
    return figures


def get_figure_text(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_wilcoxon_and_holm_match_known_values():
    assert statistics.compute_wilcoxon_p_value([1, 2, 3, 4, 5, 6]) == 2 / 64
    # Darwin's plants, which are Fisher's and SciPy's example.
    differences = [6, 8, 14, 16, 23, 24, 28, 29, 41, -48, 49, 56, 60, -67, 75]
    assert statistics.compute_wilcoxon_p_value(differences) == pytest.approx(0.04126, abs=1e-5)
    assert (
        statistics.compute_wilcoxon_p_value([0, 0, 0])
        == statistics.compute_wilcoxon_p_value([0.3])
        == statistics.compute_wilcoxon_p_value([1e-17] * 9)
        == 1
    )
    assert statistics.compute_wilcoxon_p_value([0.3 - 0.2, 0.1, -0.1, 0.1, 0]) == 10 / 16
    assert statistics.apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )
    assert statistics.apply_holm_correction([0.7, 0.6]) == [1, 1] and statistics.apply_holm_correction([]) == []


def test_each_dataset_gets_block_and_correction_spans_all(captured_figures):
    ious = np.random.default_rng(0).uniform(0.3, 0.7, (4, 20)) + np.array([[0], [0.2], [0.1], [0]])
    first, second = "first (7:3 protocol), test", "second, test"
    directories = list(map(write_evaluation, "abcd", ious, (first, first, second, second), strict=True))
    inputs = zip(("U-Net", "Mine", "Mine", "U-Net"), directories, strict=True)
    cli.main(["--mode=compare", *(f"--input={name}={directory}" for name, directory in inputs), "--output=all"])
    table = read_rows(Path("all/comparison.csv"))
    assert [(row["name"], row["data"][0]) for row in table] == [(n, d) for d in "fs" for n in ("U-Net", "Mine")]
    uncorrected = [stats.wilcoxon(ious[1], ious[0]).pvalue, stats.wilcoxon(ious[2], ious[3]).pvalue]
    assert [float(row["uncorrected_p_value"]) for row in table[1::2]] == pytest.approx(uncorrected)
    assert [float(row["p_value"]) for row in table[1::2]] == pytest.approx([2 * uncorrected[0], uncorrected[1]])
    assert table[0]["best"] == "failed hd95" and "sensitivity specificity accuracy" in table[1]["best"]

    result = mcan_jax.compare({"U-Net": ["a", "d"], "Mine": ["b", "c"]})
    markdown, latex = (Path(f"all/comparison.{suffix}").read_text() for suffix in ("md", "tex"))
    for text, bold in ((markdown, "**{}**"), (latex, "\\textbf{{{}}}"), (result._repr_html_(), "<b>{}</b>")):
        assert text.count("first (7:3 protocol), test, 20 images") >= 4 and "correction for 2" in text
        assert bold.format(f"{ious[2].mean():.3f}") in text
    assert "7:3 protocol" in get_figure_text(captured_figures[0])
    assert "--save=masks: U-Net, Mine." in str(result) and not result.figures


def test_latex_has_labels_and_a_table_with_datasets_side_by_side(captured_figures):
    evaluations = {
        "Base": [write_evaluation("a", [0.5, 0.5]), write_evaluation("b", [0.25], "second_set, test")],
        "Mine": [write_evaluation("c", [0.75, 0.75])],
    }
    table = mcan_jax.compare(evaluations, output="my_paper").tables[-1]
    base, mine = table.sections[0].rows
    assert (base[2], base[6], mine[2], mine[5:]) == ("0.500", "0.250", "0.750", [""] * 4)
    latex = Path("my_paper/comparison.tex").read_text()
    names = re.findall(r"\\label\{tab:my-paper:(.*)\}", latex)
    assert names == ["per-image", "pooled", "differences", "datasets"]
    assert r"\multicolumn{4}{c}{second\_set, test, 1 images} \\" in latex
    assert r"\cmidrule(lr){2-5} \cmidrule(lr){6-9}" in latex


def test_only_identical_image_sets_are_paired(captured_figures):
    write_evaluation("a", [0.5, 0.6])
    write_evaluation("fewer", [0.5])
    write_evaluation("other_data", [0.5], "second, test")
    write_evaluation("also_other_data", [0.7], "second, test")
    write_evaluation("renamed", [0.5, 0.6], "first (7:3 protocol), test")
    for names in (["a", "fewer", "other_data", "also_other_data"], ["a", "other_data"]):
        with pytest.raises(UserError, match="different images or ground truth"):
            mcan_jax.compare(names)
    assert [row["p_value"] for row in mcan_jax.compare({"One": ["a", "other_data"]}).rows] == [None, None]
    assert mcan_jax.compare(["other_data", "also_other_data"]).rows[1]["p_value"] == 1
    _, row = mcan_jax.compare(["a", "renamed"]).rows
    assert row["p_value"] == 1 and "7:3 protocol" in row["data"] and "iou" in row["best"]


def test_duplicate_names_are_disambiguated_without_full_paths(captured_figures):
    directories = [
        Path(write_evaluation(name, [0.5])).resolve() for name in ("a/out", "b/out", "x/c/out", "y/c/out")
    ]
    assert [row["name"] for row in mcan_jax.compare(directories).rows] == [
        "a/out",
        "b/out",
        "out (3)",
        "out (4)",
    ]


def test_old_evaluation_in_run_recovers_training_time_and_validation_leak(captured_figures):
    for run in "ab":
        write_evaluation(
            f"{run}/eval/first-val-epoch2", [0.5], "first, val", model={"run": run, "parameters": 7}
        )
        Path(run, "config.json").touch()
        Path(run, "history.csv").write_text("epoch,seconds\n1,100\n2,80\n")
    assert "| a † | 7 | ? | 3.0 min |" in str(mcan_jax.compare(["a", "b"]))


def test_ensemble_scores_predicted_masks_and_saved_masks_make_figure(captured_figures):
    def make_config(name="folder", source="data", size=32):
        fields = {"data.source": source, "data.image_size": size, "model.name": ThresholdModel}
        return mcan_jax.get_config(f"mcan:{name}", fields | {"train.batch_size": 4, "train.epochs": 1})

    sources.write_split_source(Path("data"), train=4, val=2, test=3)
    sources.write_flat_source(Path("other/train"), [10, 11, 12, 13, 14, 200])
    shutil.copytree("data/val", "other/val")
    small = mcan_jax.train(make_config(size=16), "small")
    large = mcan_jax.train(make_config("folder_paper", "other"), "large")
    data = ["--config=mcan:folder", "--config.data.source=data", "--mode=eval", "--trust-model-code"]
    cli.main([*data, "--model=small", "--model=large", "--save=masks", "--output=both"])
    predictor = mcan_jax.load(small, large)
    for image in Path("data/test/images").iterdir():
        saved = np.asarray(Image.open(f"both/masks/{image.stem}_segmentation.png"))
        assert saved.any() and np.array_equal(saved, predictor.predict(image).mask)
    both = read_metrics("both")
    assert both["overlap"] + both["validation_overlap"] == [
        "case200"
    ]  # Only the second member has it in its data.
    assert (both["model"]["parameters"], len(both["model"]["members"])) == (2, 2)
    assert "<h2>Training" not in Path("both/report.html").read_text()  # It has no curves to show.
    rescored = mcan_jax.evaluate(config=make_config(), predictions="both/masks")
    assert rescored.per_image == both["per_image"] and not rescored.resized_predictions

    single = mcan_jax.evaluate(small, save="masks")
    shutil.rmtree("data")  # The figure needs only the evaluations.
    result = mcan_jax.compare([single, "both"], cases="worst:2", output="all")
    assert [path.name for path in result.figures] == ["comparison_cases.pdf", "comparison_cases.png"]
    worst = min(single.images, key=lambda row: row["iou"])
    assert "Cases: 2 of 3, those with the lowest mean IoU" in str(result) and "lowest" in get_figure_text(
        captured_figures[-1]
    )
    seconds = [row["training_seconds"] for row in result.rows]
    assert seconds == pytest.approx(np.cumsum([run.history[0]["seconds"] for run in (small, large)]))
    mcan_jax.compare([single, "both"], cases=[worst["id"]], output="all")
    assert get_figure_text(captured_figures[-1]).count(
        "case2"
    ) == 1 and f"{worst['iou']:.2f}" in get_figure_text(captured_figures[-1])
    assert "No evaluation has the id 'x'" in get_exit_message(
        "--mode=compare", "--input=small", "--input=both", "--cases=x"
    )

    # Masks that are not the scored ones are neither drawn nor replaced.
    Image.new("1", (40, 30)).save("both/masks/case200_segmentation.png")
    assert "--save=masks: both." in str(mcan_jax.compare([single, "both"], output="all"))
    assert not list(Path("all").glob("*cases*"))
    with pytest.raises(UserError, match="Cannot overwrite"):
        mcan_jax.evaluate(large, split="all", save="masks", output="both")

    on_val = mcan_jax.evaluate(large, split="val", save="masks")
    assert "(7:3 protocol), val, 2 images, which selected the model's checkpoint" in str(on_val)
    result = mcan_jax.compare({"a": on_val, "b": on_val})
    for text in (str(result), *(" ".join(get_figure_text(figure).split()) for figure in captured_figures[-4:])):
        assert "7:3 protocol" in text and "a †" in text and "selected its checkpoint" in text
    assert str(Path.cwd()) not in json.dumps(on_val.summary)
