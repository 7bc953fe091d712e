"""Splits that keep duplicates and patients together."""

from pathlib import Path

import pytest
from PIL import Image

from lesion_io.errors import DataError
from mcan_jax import cli
from mcan_jax.data import duplicates
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic import LesionFolder
from tfds_isic.metadata import patients

pytestmark = pytest.mark.usefixtures("in_process")


def get_splits_by_id(**splitting):
    dataset = prepare_dataset("folder", "data", 32, **splitting)
    return {example["id"].decode(): split for split in dataset.splits for example in dataset.get_split(split)}


def test_isic_2017_cross_split_duplicates_are_found(assets):
    dataset = prepare_dataset("folder", str(assets / "data/isic2017_small"), 128)
    lines = duplicates.find_cross_split_duplicates(dataset)
    assert len(lines) == 32
    assert "ISIC_0015982 in test is ISIC_0012175 in train" in lines  # The same file.
    assert "ISIC_0014698 in test is ISIC_0000186 in train" in lines  # A different crop.
    assert "ISIC_0014826 in test is ISIC_0000162 in train" in lines  # Different colors.


def test_preparation_reports_cross_split_duplicates(capsys):
    sources.write_near_duplicate(sources.write_split_source(Path("data")) / "test", 3, "other name")
    cli.main(["--config=mcan:folder", "--config.data.source=data", "--mode=prepare"])
    assert capsys.readouterr().out.endswith(":\n  - other name in test is case3 in train\n")


def test_generated_split_groups_duplicates_and_otherwise_follows_id_hash():
    sources.write_flat_source(Path("data"), range(20))
    assert get_splits_by_id() == get_splits_by_id(group_duplicates=False)
    for number in range(20):
        sources.write_near_duplicate(Path("data"), number, f"copy{number}")
    for splitting in ({}, {"folds": 3, "fold": 2}):
        splits = get_splits_by_id(**splitting)
        assert set(splits.values()) == {"train", "val", "test"}
        assert all(splits[f"case{number}"] == splits[f"copy{number}"] for number in range(20))


def write_variants(directory, numbers, name):
    """Writes unrelated images under Roboflow variant names, so that only the names link them."""
    for variant, number in enumerate(numbers):
        id = f"{name}_jpg.rf.{variant:016x}{number:016x}"
        sources.write_pair(directory / f"images/{id}.jpg", directory / f"masks/{id}.png", number)


def write_flipped(directory, number, name):
    for image, kind in zip(sources.make_pair(number), ("images", "masks"), strict=True):
        image.transpose(Image.Transpose(number % 7)).save(directory / kind / f"{name}.png")


@pytest.mark.parametrize("splitting", [{}, {"folds": 3, "fold": 2}])
def test_flipped_duplicates_and_roboflow_variants_stay_in_one_split(splitting):
    sources.write_flat_source(Path("data"), range(10))
    for number in range(10):
        write_flipped(Path("data"), number, f"flipped{number}")
        write_variants(Path("data"), (100 + number, 200 + number), f"image{number}")
    splits = get_splits_by_id(**splitting)
    assert set(splits.values()) == {"train", "val", "test"}
    assert all(splits[f"case{number}"] == splits[f"flipped{number}"] for number in range(10))
    assert len({(id.partition("_")[0], split) for id, split in splits.items() if "rf" in id}) == 10


def test_upright_search_reproduces_splits_of_release_0_2_0():
    sources.write_flat_source(Path("data"), range(8))
    for number in range(8):
        sources.write_near_duplicate(Path("data"), number, f"copy{number}")
        write_flipped(Path("data"), number, f"flipped{number}")
    held_out = {
        id: split for id, split in get_splits_by_id(duplicate_search="upright").items() if split != "train"
    }
    assert held_out == dict.fromkeys(("case4", "copy4", "flipped0", "flipped5", "flipped6"), "test") | {
        "case7": "val",
        "copy7": "val",
    }


def test_roboflow_variants_across_predefined_splits_are_reported_and_cached(monkeypatch):
    directory = sources.write_split_source(Path("data"))
    write_variants(directory / "train", [50], "mole")
    write_variants(directory / "test", [51], "mole")
    write_variants(directory / "val", [52], "mole2")
    dataset = prepare_dataset("folder", "data", 32)
    expected = [f"mole_jpg.rf.{51:032x} in test is mole_jpg.rf.{50:032x} in train"]
    assert duplicates.find_cross_split_duplicates(dataset) == expected
    monkeypatch.delattr(duplicates, "get_split_descriptors")
    assert duplicates.find_cross_split_duplicates(dataset) == expected


def test_each_image_is_tested_in_one_fold_with_its_patient():
    sources.write_flat_source(Path("data"), range(24))
    Path("groups.csv").write_text("image_id,patient_id\n" + "".join(f"case{n},p{n % 8}\n" for n in range(24)))
    folds = [get_splits_by_id(groups="groups.csv", folds=4, fold=fold) for fold in range(1, 5)]
    assert all([splits[f"case{n}"] for splits in folds].count("test") == 1 for n in range(24))
    for splits in (*folds, get_splits_by_id(groups="groups.csv")):
        assert all(splits[f"case{n}"] == splits[f"case{n % 8}"] for n in range(24))
    with pytest.raises(DataError, match=r"too few groups \(8\)"):
        get_splits_by_id(groups="groups.csv", folds=9, fold=9)


def test_folds_exclude_predefined_test_split():
    sources.write_split_source(Path("data"))
    assert set(get_splits_by_id(folds=2, fold=1)) == {f"case{number}" for number in (*range(8), 100, 101, 102)}


@pytest.mark.parametrize(
    "table",
    [
        "image_id,patient_id\ncase0,A\ncase1,\ncase100,\ncase200,A\n",
        "\ufeffStudy 7;\r\n\r\n File name ; Patient ID\r\n"
        "x\\case0.PNG; a\r\n;\r\ncase1;NA\r\ncase100;NA\r\ncase200;A ",
        'lesion_id\tdx\timage_id\n1\t"a,\nb"\tcase0\n2\t\tcase1\n3\t\tcase100\n1\t\tcase200\n1\t\tabsent\n',
        "img_id,Patient No,lesion_id\ncase0,A,1\ncase1,B,2\ncase100,C,3\ncase200,A,4\n",
        "id,photo,patient_id,subject_id\n1,case0,,A\n2,case1,,B\n3,case100,,C\n4,case200,,A\n",
        "id,patient,lesion\ncase0,A,1\ncase1,B,1\ncase100,C,1\ncase200,A,2\n",
        "id,patient,lesion,group\ncase0,A,1,x\ncase1,,,y\ncase100,,,x\ncase200,,1,y\n",
    ],
)
def test_table_variants_reveal_patient_in_two_splits(table, caplog):
    sources.write_split_source(Path("data"), train=2, val=1, test=1)
    Path("groups.csv").write_bytes(table.encode())
    get_splits_by_id(groups="groups.csv")
    assert "1 patients or lesions, such as that of case200, are in more" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"id,patient\ncase0,A\n", "no row for 1 images, such as case1"),
        (b"id,patient\ncase0,A\ncase1,A\ncase0,B\n", "case0 in two groups"),
        (b"id,patient\ncase0,\ncase1,NA\n", "no patient or lesion .* column 'patient'"),
        (b"case0,A\ncase1,A\n", "needs a header"),
        (b"id,patient\ncase0,Jos\xe9\n", "no row for 1 images"),
        (b'id,patient\ncase0,"A\ncase1,B\n', "line 2 has a stray quote"),
    ],
)
def test_incomplete_or_contradictory_groups_table_is_rejected(table, message):
    sources.write_flat_source(Path("data"), range(2))
    Path("groups.csv").write_bytes(table)
    with pytest.raises(DataError, match=message):
        get_splits_by_id(groups="groups.csv")


def test_groups_note_lists_columns_and_group_count(caplog):
    sources.write_flat_source(Path("data"), range(3))
    write_variants(Path("data"), (10, 11), "mole")
    Path("groups.csv").write_text(
        "img_id,patient_id,Lesion No,owner\ncase0,,1,x\ncase1,,1,x\ncase2,,,x\nmole.jpg,,2,x\n"
    )
    get_splits_by_id(groups="groups.csv")
    assert (
        "groups.csv: the columns 'img_id', 'Lesion No' put 4 images in 2 groups. The other 1 have no known "
        "patient or lesion. Not used: 'patient_id' (empty), 'owner'."
    ) in caplog.messages


def test_legacy_headings_reproduce_groups_of_release_0_2_0():
    manifest = LesionFolder().list_pairs(sources.write_flat_source(Path("data"), range(2)))
    Path("groups.csv").write_text("id,subject_id,lesion\ncase0,A,1\ncase1,A,2\n")
    assert patients.read_groups(Path("groups.csv"), manifest) == {"case0": "patient a", "case1": "patient a"}
    groups = patients.read_groups(Path("groups.csv"), manifest, legacy_headings=True)
    assert groups == {"case0": "lesion 1", "case1": "lesion 2"}
