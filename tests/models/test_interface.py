import pytest

from lesion_io.errors import UserError
from mcan_jax.models.interface import check_size_multiple


@pytest.mark.parametrize(("height", "width"), [(100, 128), (128, 100), (0, 32), (-32, 32)])
def test_size_check_rejects_non_multiples_and_names_actual_size(height, width):
    with pytest.raises(UserError, match=f"MCAN requires .* multiples of 32 .* but got {height}×{width}"):
        check_size_multiple("MCAN", height, width, multiple=32)


def test_size_check_suggests_nearby_valid_sizes():
    with pytest.raises(UserError, match="such as 96, 128, 160"):
        check_size_multiple("MCAN", 100, 100, multiple=32)
    check_size_multiple("MCAN", 96, 160, multiple=32)
