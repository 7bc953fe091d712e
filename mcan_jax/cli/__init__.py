"""The `mcan` command: parses the arguments, calls the API and prints. JAX and TFDS are imported lazily."""

import argparse
import contextlib
import errno
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from mcan_jax.cli.arguments import parse_arguments
from mcan_jax.runtime import installation, settings

RESUMABLE_MODES = ("train", "ablate", "predict", "batch", "review")
DISK_FULL_REMEDY = "Finished work is kept. Free some disk space, and run the same command again."
SIGINT_EXIT_CODE = 130


def main(arguments: Sequence[str] | None = None) -> None:
    options, overrides = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    # Training tunes the allocator by its config, unless jax.distributed has to start JAX before that.
    training_tunes_allocator = options.mode in ("train", "ablate") and not options.coordinator
    settings.configure(tune_allocator=not training_tunes_allocator)
    try:
        run_mode(options, overrides)
    except KeyboardInterrupt:
        hint = " The same command resumes from what was saved." if options.mode in RESUMABLE_MODES else ""
        print(f"Stopped.{hint}", file=sys.stderr)
        sys.exit(SIGINT_EXIT_CODE)


def run_mode(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Runs `options.mode` and prints its result. An error that the user can fix exits with one message."""
    from lesion_io.errors import DataError, UserError
    from mcan_jax.cli.modes import MODES

    try:
        with (
            installation.explain_missing_packages(),
            _join_processes(options) if options.coordinator else contextlib.nullcontext(),
        ):
            result = MODES[options.mode](options, overrides)
            if not options.coordinator or _import_processes().is_main_process():
                print(result)
    except (UserError, DataError, OSError) as error:
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        is_distributed = options.coordinator and installation.has_full_install()
        exit_with_error = _import_processes().exit_with_error if is_distributed else sys.exit
        exit_with_error(f"error: {error}. {DISK_FULL_REMEDY}" if is_disk_full else f"error: {error}")


@contextlib.contextmanager
def _join_processes(options: argparse.Namespace) -> Iterator[None]:
    processes = _import_processes()
    with processes.handle_distributed_errors():
        processes.initialize_distributed(
            options.coordinator,
            process_count=options.processes,
            process_index=options.process,
            timeout=options.coordinator_timeout or processes.DEFAULT_CONNECT_TIMEOUT,
        )
        yield


def _import_processes() -> ModuleType:
    from mcan_jax.runtime import processes  # It imports JAX, which prediction does not need.

    return processes
