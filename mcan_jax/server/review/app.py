"""The review session, and the routes that concern the whole prediction directory."""

import contextlib
import logging
import threading
import webbrowser
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from fastapi import FastAPI
from starlette.responses import HTMLResponse, Response
from starlette.staticfiles import StaticFiles

from mcan_jax.config.overrides import Overrides
from mcan_jax.geometry.region_properties import make_square_spacing
from mcan_jax.server.app import AsciiJsonResponse, create_base_app
from mcan_jax.server.decoding_pool import DecodingPool
from mcan_jax.server.listener import Listener
from mcan_jax.server.review import views
from mcan_jax.server.review.download_routes import create_download_router
from mcan_jax.server.review.editing_routes import create_editing_router
from mcan_jax.server.review.export_worker import ExportWorker
from mcan_jax.server.review.fine_tuning import MIN_IMAGE_COUNT, FineTuningManager
from mcan_jax.server.review.gallery_routes import create_gallery_router
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.review.model_routes import create_model_router
from mcan_jax.server.review.model_selector import ModelSelector
from mcan_jax.server.review.prediction_worker import PredictionWorker

PAGE_DIRECTORY = Path(__file__).parent / "page"
PAGE_FRAGMENTS = ("editor/editor.html", "fine-tuning.html")
log = logging.getLogger(__name__)


class ReviewSession:
    """The state and background workers of one review. Prediction starts immediately.

    Args:
        inputs: Image files, and directories to search for them. It may be empty.
        output_directory: The prediction directory.
        model: A model source. If given, it also replaces other models' unreviewed masks. By default those
            are kept, and new images use the model that was chosen on the page, or else the default one.
        overrides: Overrides of `predict` config fields.
        trust_model_code: As for `mcan_jax.load`.
        mm_per_pixel: The scale of the images in `inputs` or, if there are none, of this session's uploads.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        output_directory: Path,
        *,
        model: str | None = None,
        overrides: Overrides | None = None,
        trust_model_code: bool = False,
        mm_per_pixel: float | None = None,
    ) -> None:
        make_square_spacing(mm_per_pixel)  # Raises for an invalid value.
        self.output_directory = output_directory
        self.repository = ImageRepository(inputs, output_directory)
        self.model_selector = ModelSelector(
            output_directory, model, overrides or {}, trust_model_code=trust_model_code
        )
        self.fine_tuning = FineTuningManager(self.repository)
        predictor = self.model_selector.active_spec.load_predictor()
        self.prediction_worker = PredictionWorker(self.repository, predictor)
        self.model_selector.start_worker(self.prediction_worker, mm_per_pixel)
        self.export_worker = ExportWorker(self.repository.directory)

    def close(self) -> None:
        """Stops the workers, and brings the exported tables up to date."""
        self.fine_tuning.stop()
        self.prediction_worker.stop()
        self.export_worker.stop()


def serve_review(session: ReviewSession, listener: Listener, *, open_browser: bool) -> None:
    """Serves the review page until Ctrl-C."""
    url = listener.format_url()
    log.info("Your work is saved in %s. Ctrl-C stops. The review is at %s", session.output_directory, url)
    if open_browser:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    try:
        listener.serve(create_review_app(session, token=listener.token))
    finally:
        session.close()  # After a second Ctrl-C, uvicorn skips the lifespan's shutdown.


def create_review_app(session: ReviewSession, *, token: str | None = None) -> FastAPI:
    repository, worker, pool = session.repository, session.prediction_worker, DecodingPool()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        session.close()  # After SIGTERM, uvicorn ends the process instead of returning.

    app = create_base_app(token=token, openapi_url=None, lifespan=lifespan)
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.include_router(create_editing_router(repository, worker, pool.pixel_budget))
    app.include_router(create_gallery_router(repository, worker, pool))
    app.include_router(create_download_router(repository.directory, session.export_worker))
    app.include_router(create_model_router(session.model_selector, session.fine_tuning, worker))

    @app.get("/")
    def get_index() -> Response:
        html = (PAGE_DIRECTORY / "index.html").read_text("utf-8")
        for name in PAGE_FRAGMENTS:
            html = html.replace(f"<!-- {name} -->", (PAGE_DIRECTORY / name).read_text("utf-8"))
        return HTMLResponse(html)

    @app.get("/api/state")
    def get_state(cursor: str = "") -> Response:
        """Returns the session's state, with the records that changed after `cursor`."""
        is_busy = worker.is_busy  # Read first, so that the records are complete whenever it is False.
        changes, fine_tuning = repository.list_changes(cursor), session.fine_tuning.read_state()
        export_error = session.export_worker.error
        state = {
            "cursor": changes.cursor,
            "changes": views.serialize_changes(changes),
            "outputDirectory": str(session.output_directory.absolute()),
            "modelChecksum": worker.predictor.ensemble.checksum,
            "supportsPoints": worker.predictor.supports_points,
            "isBusy": is_busy,
            "pendingCount": worker.pending_count,
            "errors": worker.errors + ([export_error] if export_error else []),
            "fineTuning": fine_tuning | {"minImageCount": MIN_IMAGE_COUNT},
        }
        return AsciiJsonResponse(state)

    return app
