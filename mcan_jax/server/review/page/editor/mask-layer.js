// Renders a MaskDocument's contour at screen resolution. This is only a preview: the server rasterizes the
// mask.
import { $ } from "/static/dom.js";
import { resetContext } from "./viewport.js";

const CONTOUR_COLOR = "#00ff80";
const LINE_WIDTH = 2;
const FILL_OPACITY = 0.06;
const layer = $("#mask-layer");
const maskCanvas = new OffscreenCanvas(1, 1);
const stencilCanvas = new OffscreenCanvas(1, 1);
const pathCache = new WeakMap();

export function createPolylinePath(points) {
  const path = new Path2D();
  path.moveTo(...points[0]);
  for (const point of points) path.lineTo(...point);
  return path;
}

function getCachedPath(shape) {
  if (!pathCache.has(shape)) {
    const path = new Path2D();
    for (const [row, start, end] of shape.runs ?? []) path.rect(start, row, end - start, 1);
    for (const contour of shape.contours ?? []) path.addPath(createPolylinePath(contour));
    pathCache.set(shape, path);
  }
  return pathCache.get(shape);
}

// Clears `canvas`, and draws `shapes` on it, clipped to `image`.
function drawShapes(canvas, shapes, image) {
  if (canvas.width !== layer.width || canvas.height !== layer.height) {
    Object.assign(canvas, { width: layer.width, height: layer.height });
  }
  const context = resetContext(canvas);
  context.fillStyle = context.strokeStyle = CONTOUR_COLOR;
  context.rect(0, 0, image.width, image.height);
  context.clip();
  for (const shape of shapes) drawShape(context, shape, image);
}

function drawShape(context, shape, image) {
  context.save();
  if (shape.is_foreground === false) context.globalCompositeOperation = "destination-out";
  if (shape.kind === "saved" || shape.kind === "contours") {
    context.fill(getCachedPath(shape), shape.kind === "saved" ? "nonzero" : "evenodd");
  } else if (shape.kind === "stencil") {
    drawShapes(stencilCanvas, shape.shapes, image);
    context.resetTransform();
    context.drawImage(stencilCanvas, 0, 0);
  } else if (shape.kind === "polygon") {
    context.fill(createPolylinePath(shape.points), "evenodd");
  } else {
    Object.assign(context, { lineWidth: 2 * shape.radius, lineCap: "round", lineJoin: "round" });
    context.stroke(createPolylinePath(shape.points));
    context.beginPath(); // A one-point stroke has zero length, so stroke() draws nothing.
    context.arc(...shape.points[0], shape.radius, 0, 2 * Math.PI);
    context.fill();
  }
  context.restore();
}

// `draftStroke` is a stroke in progress. `showsFill` distinguishes foreground from holes, but tints the skin.
export function renderMask(maskDocument, draftStroke, showsFill) {
  const layerContext = layer.getContext("2d");
  layerContext.reset();
  if (!maskDocument || !layer.width || !layer.height) return;
  drawShapes(maskCanvas, maskDocument.mask.shapes.concat(draftStroke ?? []), maskDocument.image);

  // The contour is the mask's dilation (four shifted copies) minus the mask.
  const shift = Math.round(LINE_WIDTH * devicePixelRatio);
  for (const [x, y] of [
    [shift, 0],
    [-shift, 0],
    [0, shift],
    [0, -shift],
  ])
    layerContext.drawImage(maskCanvas, x, y);
  layerContext.globalCompositeOperation = "destination-out";
  layerContext.globalAlpha = showsFill ? 1 - FILL_OPACITY : 1;
  layerContext.drawImage(maskCanvas, 0, 0);
}
