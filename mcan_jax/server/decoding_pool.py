"""Bounds the memory of decoded images, which a small compressed upload can make arbitrarily large."""

import asyncio
import contextlib
import gc
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from lesion_io.images.input_image import InputImage
from lesion_io.parallel import CPU_COUNT
from mcan_jax.runtime import allocator
from mcan_jax.server.limits import create_overload_error
from mcan_jax.server.uploads import Upload

MAX_PENDING_UPLOADS = 32  # Fully received, and either queued or running.
MAX_PIXELS_IN_FLIGHT = 150_000_000
MIN_PIXELS_TO_RELEASE = 50_000_000  # Below this peak, reusing freed memory is worth more than returning it.
RELEASE_DELAY_SECONDS = 1.0


class PixelBudget:
    """A semaphore weighted by pixel count. It returns freed memory to the system once it is idle."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queue_lock = (
            threading.Lock()
        )  # Held while waiting, so that small images cannot starve a large one.
        self._pixel_count = self._peak_pixel_count = 0

    @contextlib.contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        """Blocks until `pixel_count` fits within MAX_PIXELS_IN_FLIGHT, or nothing else is reserved."""
        with self._queue_lock, self._condition:
            while self._pixel_count and self._pixel_count + pixel_count > MAX_PIXELS_IN_FLIGHT:
                self._condition.wait()
            self._pixel_count += pixel_count
            self._peak_pixel_count = max(self._peak_pixel_count, self._pixel_count)
        try:
            yield
        except Exception as error:
            _clear_frames(error)
            raise
        finally:
            with self._condition:
                self._pixel_count -= pixel_count
                self._condition.notify()
                if not self._pixel_count and self._peak_pixel_count >= MIN_PIXELS_TO_RELEASE:
                    # The delay lets the request finish, and free its body.
                    timer = threading.Timer(RELEASE_DELAY_SECONDS, self._release_memory)
                    timer.daemon = True
                    timer.start()

    def _release_memory(self) -> None:
        with self._condition:
            if self._pixel_count or not self._peak_pixel_count:
                return
            self._peak_pixel_count = 0
        gc.collect()
        allocator.release_freed_memory()


class DecodingPool:
    """Processes uploads on one thread per CPU, within `pixel_budget`. Use it from one event loop."""

    def __init__(self) -> None:
        self.pixel_budget = PixelBudget()
        self._executor = ThreadPoolExecutor(CPU_COUNT)
        self._pending_count = 0

    async def process_upload[Result](self, upload: Upload, handler: Callable[[Upload], Result]) -> Result:
        """Returns `handler(upload)`, or raises a 503 if MAX_PENDING_UPLOADS are already pending."""

        def run_handler() -> Result:
            with self.pixel_budget.reserve(InputImage(upload.content).read_pixel_count()):
                return handler(upload)

        if self._pending_count >= MAX_PENDING_UPLOADS:
            raise create_overload_error(f"{MAX_PENDING_UPLOADS} images are pending")
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(run_handler))
        finally:
            self._pending_count -= 1


def _clear_frames(error: BaseException | None) -> None:
    """Frees the local variables in the tracebacks of `error`, which hold partly decoded images."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
