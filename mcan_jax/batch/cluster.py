"""Starts a private Ray instance on this machine, or connects to a cluster."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import accelerators, ray_constants
from ray._private.node import Node

from lesion_io.errors import UserError
from lesion_io.parallel import CPU_COUNT

LOOPBACK_ADDRESS = "127.0.0.1"
# The default store is 30% of the memory, which readers would fill with images ahead of the model.
OBJECT_STORE_BYTES_PER_CPU = 256 << 20
MAX_OBJECT_STORE_BYTES = (2 if sys.platform == "darwin" else 8) << 30  # Ray refuses more on macOS.


@contextlib.contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Connects to the cluster at `address`, or to a new local instance if it is None, inside the context."""
    options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        if address is None:
            options |= stack.enter_context(isolate_local_ray())
        elif "://" in address:
            raise UserError("Ray Data does not run through Ray Client. Run on a node with --ray-address=auto.")
        stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", **options)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            if address is None:
                raise
            raise UserError(
                f"Cannot connect to Ray at {address}: {str(error).rstrip('.')}. Run this command on a node of "
                "the cluster, or omit --ray-address to use only this machine."
            ) from None
        yield


@contextlib.contextmanager
def isolate_local_ray() -> Iterator[dict[str, Any]]:
    """Confines the Ray nodes that start inside the context to loopback. Yields their options for `ray.init`."""
    environment = {
        # Otherwise Ray replaces 127.0.0.1 by the address that routes to 8.8.8.8, and listens there.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # Other users of this machine can reach loopback too.
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_worker_niceness": "0",  # At the default of 15, any other busy process starves the job.
    }
    with (
        tempfile.TemporaryDirectory(
            prefix="mcan-", dir=get_default_system_temp_dir(), ignore_cleanup_errors=True
        ) as temp_directory,
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Under `uv run`, Ray would copy the working directory, with its images, and build a new environment.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # The API server queries cloud metadata addresses even without the dashboard and usage statistics, and
        # no option disables it. The autoscaler and the log monitor would only cost start-up time.
        mock.patch.multiple(
            Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT, start_log_monitor=mock.DEFAULT
        ),
    ):
        yield {
            "include_dashboard": False,
            "num_cpus": CPU_COUNT,
            # Explicit counts disable accelerator detection, which queries a metadata address for TPUs.
            "num_gpus": 0,
            "resources": dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0),
            "object_store_memory": min((CPU_COUNT + 1) * OBJECT_STORE_BYTES_PER_CPU, MAX_OBJECT_STORE_BYTES),
            "_node_ip_address": LOOPBACK_ADDRESS,
            "_temp_dir": temp_directory,
        }
