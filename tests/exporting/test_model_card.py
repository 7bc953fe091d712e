"""The README.md that `export(model_card=True)` writes."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax.exporting.model_card import format_model_card
from mcan_jax.storage.sources import read_model


def test_card_states_the_records_of_the_exported_file(tmp_path):
    title, overrides = "Clinic | <b>A</b>\n[link](x)", {"predict.level": 1.25}
    path = tmp_path / "patient-directory" / "ours.safetensors"
    mcan_jax.export("bundled", path, data_title=title, overrides=overrides, model_card=True)
    card, runs = ModelCard.load(path.with_name("README.md")), read_model(path).training
    assert card.data.pipeline_tag == "image-segmentation"
    for row in ("File | ours.safetensors", "Parameters | 132,689", "Prompts | A box", "predict.level | 1.25"):
        assert f"| {row} |" in card.text
    rows = [line for line in card.text.splitlines() if line.endswith("% |")]
    assert [row.split()[-2] for row in rows] == [f"{100 * run['val_iou']:.1f}%" for run in runs]
    assert rows[-1].startswith(r"| Clinic \| \<b\>A\</b\> \[link\](x) | train: ")
    assert "patient-directory" not in card.content and "trust_model_code" not in card.content


def test_existing_card_stops_the_export(tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(UserError, match=r"README\.md already exists"):
        mcan_jax.export("bundled", tmp_path / "model.safetensors", model_card=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine"]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_model_file_gets_a_card(version):
    model = read_model(Path(__file__).parents[1] / f"stored/model_format_{version}.safetensors")
    card = format_model_card(model, filename="model.safetensors")
    assert f"| {model.training[-1]['data']['title']} |" in card
    assert ("trust_model_code=True" in card) == (":" in model.config.model.name)
