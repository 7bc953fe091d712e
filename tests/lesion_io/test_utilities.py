"""File, dictionary and thread-pool utilities, and the formats that they store."""

import itertools
import os

import numpy as np
import pytest

from lesion_io import filesystem, parallel
from lesion_io.dictionaries import flatten_dict, unflatten_dict
from lesion_io.masks.binary_masks import compute_mask_checksum


def test_stored_signature_and_checksum_formats(tmp_path):
    filesystem.write_atomic(path := tmp_path / "file", b"123456789")
    stat = path.stat()
    assert filesystem.get_stat_signature(path) == f"9 {stat.st_mtime_ns} {stat.st_ctime_ns}"
    assert filesystem.compute_file_checksum(filesystem.read_optional_bytes(path)) == "9 cbf43926"
    mask = np.unpackbits(np.frombuffer(b"123456789", np.uint8)).reshape(6, 12).astype(bool)
    assert compute_mask_checksum(mask) == "12x6-cbf43926"
    path.unlink()
    assert filesystem.get_stat_signature(path) == "" and filesystem.read_optional_bytes(path) is None


def test_failed_atomic_write_names_the_target_and_leaves_no_temporary_file(tmp_path):
    (path := tmp_path / "directory").mkdir()
    with pytest.raises(OSError) as error:
        filesystem.write_text_atomic(path, "text")
    assert error.value.filename == str(path) and list(tmp_path.iterdir()) == [path]


def test_flatten_dict_round_trips():
    tree, flat = {"a": {"b": {"c": 1}, "d": [2]}, "e": 3}, {"a/b/c": 1, "a/d": [2], "e": 3}
    assert flatten_dict(tree, separator="/") == flat and unflatten_dict(flat, separator="/") == tree


def test_map_in_threads_is_ordered_and_has_bounded_look_ahead():
    items = itertools.count()
    results = parallel.map_in_threads(str, items, thread_count=2)
    assert list(itertools.islice(results, 10)) == list(map(str, range(10))) and next(items) <= 15


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        ("2:cpu:/job\n0::/", {"cpu/job/cpu.cfs_quota_us": "500", "cpu/job/cpu.cfs_period_us": "100"}, 5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_count_honors_cgroup_quotas(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership} if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert parallel.count_usable_cpus(tmp_path) == expected
