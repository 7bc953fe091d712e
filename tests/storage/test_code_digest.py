"""Digests of user code: documentation does not count, and digests that 0.3.0 stored still verify."""

import sys

import pytest

from mcan_jax import user_code
from mcan_jax.storage.trust import find_changed_code

SOURCE = """
import flax.linen as nn

from mcan_jax import UserError
from mcan_jax.models.mcan import AEAM
from mcan_jax.ops import gelu


def scale(x):
    #function
    class Factor:
        #local_class
        value = 300

    return x[:, 1:] * Factor.value if x.ndim > 1 else None


class Net(nn.Module):
    #class
    def __call__(self, images, train):
        #method
        if images.ndim != 4:
            raise UserError("rank")
        return gelu(scale(AEAM()(images)))
"""
DIGEST_FROM_0_3_0 = "3.14-56ea30c0070144c0"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "digest_sample.py").write_text(source)
        sys.modules.pop("digest_sample", None)
        return "digest_sample:Net"

    yield write
    sys.modules.pop("digest_sample", None)


@pytest.mark.parametrize("marker", ["#function", "#local_class", "#class", "#method"])
def test_adding_or_editing_a_docstring_keeps_the_digest(write_module, marker):
    sources = [SOURCE, SOURCE.replace(marker, '"""One."""'), SOURCE.replace(marker, '"""Two\nlines."""')]
    assert len({user_code.compute_code_digest(write_module(source)) for source in sources}) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [("300", "301"), ("1:]", "2:]"), ("> 1", ">= 1"), ('"rank"', '"size"'), ("else None", "else x")],
)
def test_editing_code_changes_the_digest(write_module, old, new):
    reference = write_module(SOURCE)
    digests = {reference: user_code.compute_code_digest(reference)}
    assert find_changed_code(digests) == []
    write_module(SOURCE.replace(old, new))
    assert find_changed_code(digests) == [reference]


@pytest.mark.skipif(user_code.PYTHON_VERSION != "3.14", reason="The stored digest is of Python 3.14's bytecode")
def test_digest_from_0_3_0_verifies_unchanged_code_and_detects_an_edit(write_module):
    assert find_changed_code({write_module(SOURCE): DIGEST_FROM_0_3_0}) == []
    assert find_changed_code({write_module(SOURCE.replace("300", "301")): DIGEST_FROM_0_3_0}) == [
        "digest_sample:Net"
    ]
