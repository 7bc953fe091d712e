"""Reads an uploaded image from a request: the raw body, or the single file of a multipart form."""

from typing import NamedTuple

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from lesion_io.errors import UserError
from mcan_jax.server.limits import MAX_BODY_BYTES


class Upload(NamedTuple):
    content: bytes
    filename: str  # As the client sent it, or empty. It is not sanitized.


class _InMemoryMultiPartParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES  # By default, Starlette spools a file of over 1 MB to disk.


async def receive_upload(request: Request) -> Upload:
    """Returns the image in `request`. Raises UserError if there is none, or the form is malformed."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        upload = await _parse_form(request)
    else:
        upload = Upload(await request.body(), "")
    if not upload.content:
        raise UserError("The image is missing or empty. Send it as the request body, or as a form's file.")
    return upload


async def _parse_form(request: Request) -> Upload:
    try:
        form = await _InMemoryMultiPartParser(request.headers, request.stream(), max_files=1).parse()
    except (MultiPartException, ValueError) as error:
        raise UserError(f"Cannot parse the form ({error}). Send one image as its only file.") from None
    try:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        return Upload(await files[0].read(), files[0].filename or "") if files else Upload(b"", "")
    finally:
        await form.close()
