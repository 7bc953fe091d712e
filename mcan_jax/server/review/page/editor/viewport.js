// Displays the image with zoom and pan. The canvases have the viewport's size, independent of the image's.
import { $, $$ } from "/static/dom.js";
import { showNotification } from "../ui.js";
import { fetchBitmap } from "./image-cache.js";
import { editor } from "./state-machine.js";

const FIT_FRACTION = 0.97;
const MAX_ZOOM = 24;
const ZOOM_STEP = 1.5;

// viewport position = image position * zoom + (x, y). Emits "change" after each render.
export const transform = Object.assign(new EventTarget(), { zoom: 1, x: 0, y: 0 });
const viewport = $("#viewport");
let current = null; // {image, previewBitmap, fullBitmap, isFullBitmapRequested}
let isFitted = true;
let origin = [0, 0]; // The viewport's position on the page, as `transform` assumes it.
let windowSize = "";

export const computeDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);

const getWindowSize = () => `${innerWidth} ${innerHeight}`;
const toPageCoordinates = (x, y) => [x + $("main").scrollLeft, y + $("main").scrollTop];

export const getPointerPosition = (event) =>
  toPageCoordinates(event.clientX, event.clientY).map((value, axis) => value - origin[axis]);

// Offsets `transform` by the viewport's movement, so that the image stays still on screen.
function updateOrigin() {
  const { left, top } = viewport.getBoundingClientRect();
  const [x, y] = toPageCoordinates(left, top);
  transform.x += origin[0] - x;
  transform.y += origin[1] - y;
  origin = [x, y];
}

export const toImageCoordinates = ([x, y]) => [
  (x - transform.x) / transform.zoom,
  (y - transform.y) / transform.zoom,
];

// Clears `canvas`, and returns its context, transformed to image coordinates.
export function resetContext(canvas) {
  const context = canvas.getContext("2d");
  context.reset();
  const [zoom, x, y] = [transform.zoom, transform.x, transform.y].map((value) => value * devicePixelRatio);
  context.setTransform(zoom, 0, 0, zoom, x, y);
  return context;
}

export function showImage(image, previewBitmap) {
  if (image && image.id === current?.image.id) return;
  current?.fullBitmap?.close();
  current = image && { image, previewBitmap };
  zoomToFit();
}

function computeFitZoom() {
  const { width, height } = current.image;
  return FIT_FRACTION * Math.min(viewport.clientWidth / width, viewport.clientHeight / height);
}

function zoomToFit() {
  isFitted = true;
  windowSize = getWindowSize();
  if (current) {
    updateOrigin();
    transform.zoom = computeFitZoom();
    transform.x = (viewport.clientWidth - transform.zoom * current.image.width) / 2;
    transform.y = (viewport.clientHeight - transform.zoom * current.image.height) / 2;
  }
  renderImage();
}

export function zoomBy(factor, [x, y] = [viewport.clientWidth / 2, viewport.clientHeight / 2]) {
  if (!current) return;
  const fitZoom = computeFitZoom();
  const zoom = Math.max(fitZoom / 2, Math.min(transform.zoom * factor, Math.max(MAX_ZOOM, fitZoom)));
  const relativeChange = zoom / transform.zoom - 1;
  transform.zoom = zoom;
  panBy((transform.x - x) * relativeChange, (transform.y - y) * relativeChange);
}

export function panBy(deltaX, deltaY) {
  if (!current) return;
  // The image always covers the center of the viewport.
  const clampOffset = (offset, viewportSize, imageSize) =>
    Math.max(viewportSize / 2 - imageSize * transform.zoom, Math.min(offset, viewportSize / 2));
  transform.x = clampOffset(transform.x + deltaX, viewport.clientWidth, current.image.width);
  transform.y = clampOffset(transform.y + deltaY, viewport.clientHeight, current.image.height);
  isFitted = false;
  renderImage();
}

async function loadFullBitmap(entry) {
  entry.isFullBitmapRequested = true;
  try {
    entry.fullBitmap = await fetchBitmap(entry.image.id);
    if (entry === current) renderImage();
  } catch (error) {
    showNotification(`The image is shown at a reduced size. ${error.message}`);
  }
}

function renderImage() {
  const context = resetContext($("#image-layer"));
  $("#zoom").inert = !current;
  if (current) {
    const { image, previewBitmap, fullBitmap } = current;
    const needsFullBitmap = previewBitmap.width < image.width * Math.min(1, transform.zoom * devicePixelRatio);
    if (needsFullBitmap && !current.isFullBitmapRequested) loadFullBitmap(current);
    context.drawImage(
      needsFullBitmap && fullBitmap ? fullBitmap : previewBitmap,
      0,
      0,
      image.width,
      image.height,
    );
    $("#zoom-fit").textContent = `${Math.round(100 * transform.zoom)}%`;
  }
  transform.dispatchEvent(new Event("change"));
}

// A banner can appear at any time, even during a stroke, so it must not move the image under an editing tool.
const resizeObserver = new ResizeObserver(() => {
  if (!viewport.clientWidth) return;
  for (const canvas of $$("#viewport canvas")) {
    canvas.width = Math.round(viewport.clientWidth * devicePixelRatio);
    canvas.height = Math.round(viewport.clientHeight * devicePixelRatio);
  }
  updateOrigin();
  const mayMove = !editor.tool.onRelease || editor.state === "opening" || windowSize !== getWindowSize();
  if (isFitted && mayMove) zoomToFit();
  else renderImage();
});
// On a narrow screen, a banner resizes only `main`.
for (const element of [viewport, $("main")]) resizeObserver.observe(element);

$("#zoom-in").onclick = () => zoomBy(ZOOM_STEP);
$("#zoom-out").onclick = () => zoomBy(1 / ZOOM_STEP);
$("#zoom-fit").onclick = zoomToFit;
