"""Runs with several devices and several processes, which connect only over the loopback interface."""

import csv
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import sources

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[2]
OVERRIDES = {"data.image_size": 32, "train.batch_size": 4, "train.epochs": 3, "train.learning_rate": 0.05}
# The command line, with an evaluation mode that only synchronizes the processes until it is stopped.
SYNC_LOOP_SCRIPT = """
from mcan_jax import cli
from mcan_jax.cli.modes import MODES
from mcan_jax.runtime import processes

def sync_forever(*_):
    print("connected", flush=True)
    while True:
        processes.sync_processes()

MODES["eval"] = sync_forever
cli.main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_python(arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=REPOSITORY_ROOT, env=os.environ | environment, **pipes
    )


def start_sync_loop(port, process_index, *flags):
    distributed_flags = [f"--coordinator=127.0.0.1:{port}", "--processes=2", f"--process={process_index}"]
    return start_python(["-c", SYNC_LOOP_SCRIPT, "--mode=eval", "--config=mcan", *distributed_flags, *flags])


def wait_for_exit(processes, exit_codes=None):
    """Returns each process's (stdout, stderr), after asserting its exit code, which defaults to 0."""
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == (exit_codes or [0] * len(processes)), outputs
    return outputs


@pytest.fixture(scope="module")
def start_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    overrides = OVERRIDES | {"data.source": sources.write_split_source(directory / "data", train=21)}

    def start(workdir, *flags, process_count=1, device_count=1):
        arguments = ["-m", "tests.helpers.toy_main", "--config=mcan:folder", f"--workdir={workdir}", *flags]
        arguments += [f"--config.{name}={value}" for name, value in overrides.items()]
        environment = {"TFDS_DATA_DIR": str(directory / "tfds"), "JAX_NUM_CPU_DEVICES": str(device_count)}
        if process_count == 1:
            return [start_python(arguments, **environment)]
        arguments += [f"--coordinator=127.0.0.1:{find_free_port()}", f"--processes={process_count}"]
        return [
            start_python([*arguments, f"--process={index}"], **environment) for index in range(process_count)
        ]

    return start


@pytest.fixture(scope="module")
def single_device_run(start_run, tmp_path_factory):
    """The history and the scores of a run on one device."""
    workdir = tmp_path_factory.mktemp("single_device")
    ((stdout, _),) = wait_for_exit(start_run(workdir))
    return read_history(workdir), get_score_lines(stdout)


def read_history(workdir):
    rows = csv.DictReader((workdir / "history.csv").read_text().splitlines())
    return [float(row[name]) for row in rows for name in ("epoch", "loss", "val_loss")]


def get_score_lines(stdout):
    return stdout.splitlines()[:4]


def test_two_devices_match_single_device(start_run, single_device_run, tmp_path):
    expected_history, expected_scores = single_device_run
    ((stdout, stderr),) = wait_for_exit(start_run(tmp_path, device_count=2))
    assert "2 × cpu" in stderr
    assert read_history(tmp_path) == pytest.approx(expected_history, rel=1e-4)
    assert get_score_lines(stdout) == expected_scores


def test_two_processes_match_single_device_and_only_main_process_prints(start_run, single_device_run, tmp_path):
    expected_history, expected_scores = single_device_run
    (stdout, stderr), second_outputs = wait_for_exit(start_run(tmp_path, process_count=2))
    assert "2 × cpu in 2 processes" in stderr and second_outputs == ("", "")
    assert read_history(tmp_path) == pytest.approx(expected_history, rel=1e-4)
    assert get_score_lines(stdout) == expected_scores
    assert len(list(tmp_path.glob("tensorboard/*"))) == 3
    ((eval_stdout, _),) = wait_for_exit(start_run(tmp_path, "--mode=eval"))
    assert get_score_lines(eval_stdout) == expected_scores


def test_sigterm_in_training_stops_all_processes_and_run_resumes_on_other_devices(
    start_run, single_device_run, tmp_path, monkeypatch
):
    expected_history, _ = single_device_run
    monkeypatch.setenv("TOY_SIGNAL_STEP", "5")
    wait_for_exit(start_run(tmp_path, process_count=2), [130, 130])
    assert len(read_history(tmp_path)) < len(expected_history)
    ((_, stderr),) = wait_for_exit(start_run(tmp_path, device_count=4))
    assert "Resuming" in stderr
    assert read_history(tmp_path) == pytest.approx(expected_history, rel=1e-4)


def test_batch_size_not_divisible_by_device_count_is_rejected(start_run, tmp_path):
    ((_, stderr),) = wait_for_exit(start_run(tmp_path, device_count=3), [1])
    assert "train.batch_size=4 is not divisible by the device count, 3" in stderr and "Traceback" not in stderr


def test_coordinator_port_in_use_gives_one_message():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        ((_, stderr),) = wait_for_exit([start_sync_loop(port, 0)], [1])
    assert f"port {port} is already in use" in stderr and len(stderr.splitlines()) == 1


@pytest.mark.parametrize("process_index", [0, 1])
def test_missing_process_gives_one_message_after_timeout(process_index):
    process = start_sync_loop(find_free_port(), process_index, "--coordinator-timeout=1")
    ((_, stderr),) = wait_for_exit([process], [1])
    assert "not all processes connected within 1 s" in stderr and len(stderr.splitlines()) == 1


def test_sigterm_outside_training_exits_and_other_process_reports_lost_connection():
    port = find_free_port()
    processes = [start_sync_loop(port, index) for index in range(2)]
    first_lines = [process.stdout.readline() for process in processes]
    processes[1].terminate()
    (_, stderr), _ = wait_for_exit(processes, [1, -signal.SIGTERM])
    assert first_lines == ["connected\n"] * 2
    assert "lost its connection to another process" in stderr and len(stderr.splitlines()) == 1
