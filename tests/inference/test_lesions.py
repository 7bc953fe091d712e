"""The lesions and the name of a prediction."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from lesion_io.errors import UserError
from tests.helpers.intensity_predictor import compute_iou, create_intensity_predictor, make_discs

SHAPE = (600, 800)


@pytest.mark.parametrize("one_lesion", [True, False])
def test_every_lesion_is_listed_and_measured(one_lesion):
    image, discs = make_discs(SHAPE, (250, 300, 150), (650, 150, 60), (650, 480, 30))
    result = create_intensity_predictor(one_lesion=one_lesion).predict(image, mm_per_pixel=0.1)
    assert result.review
    assert [lesion.in_mask for lesion in result.lesions] == [True, not one_lesion, not one_lesion]
    np.testing.assert_array_equal(
        np.any([each.mask for each in result.lesions if each.in_mask], 0), result.mask
    )
    for lesion, disc, diameter in zip(result.lesions, discs, (300, 120, 60), strict=True):
        assert compute_iou(lesion.mask, disc) > 0.85
        assert lesion.measures.area == lesion.mask.sum()
        assert lesion.measures.diameter_mm == pytest.approx(diameter / 10, abs=1)
        (polygon,) = lesion.polygons
        np.testing.assert_allclose([*np.min(polygon, 0), *np.max(polygon, 0)], lesion.measures[2:6], atol=1.5)
        assert lesion.crop(0, longest_side=None).width == lesion.measures.right - lesion.measures.left
    assert result.measures.diameter == result.lesions[0].measures.diameter
    assert result.measures.area == result.mask.sum()


def test_speck_is_neither_listed_nor_flagged():
    image, _ = make_discs(SHAPE, (250, 300, 150), (656, 154, 10))
    result = create_intensity_predictor(one_lesion=False).predict(image)
    assert result.mask[154, 656] and not result.review
    assert len(result.lesions) == 1


def test_empty_mask_has_no_lesions():
    result = create_intensity_predictor().predict(np.full(SHAPE, 226, np.uint8))
    assert result.lesions == [] and result.review


def test_name_comes_from_the_argument_or_the_file(tmp_path):
    predictor, pixels = create_intensity_predictor(), make_discs((60, 80), (40, 30, 20))[0]
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    assert predictor.predict(pixels).name is None
    assert predictor.predict(path).name == str(path)
    assert predictor.predict(path.read_bytes(), name="ISIC_0000001").name == "ISIC_0000001"
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.write(path, "scans/b.png")
        assert predictor.predict(archive.open("scans/b.png")).name == "scans/b.png"
    with pytest.raises(UserError, match="name must be a non-empty string"):
        predictor.predict(pixels, name=" ")
