// Draws the tools' guides and markers, in image coordinates but at a constant size on screen.
import { createPolylinePath } from "./mask-layer.js";
import { transform } from "./viewport.js";

// In CSS pixels.
const VERTEX_RADIUS = 3.5;
const MARKER_RADIUS = 9;

// A light line over a dark one is visible on any skin tone.
function drawGuide(context, path) {
  for (const [strokeStyle, width] of [
    ["#000a", 3.5],
    ["white", 1.5],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: width / transform.zoom, lineJoin: "round" });
    context.stroke(path);
  }
}

export function drawCircle(context, center, radius) {
  const path = new Path2D();
  path.arc(...center, radius, 0, 2 * Math.PI);
  drawGuide(context, path);
}

export function drawBox(context, [[x1, y1], [x2, y2]]) {
  drawGuide(
    context,
    createPolylinePath([
      [x1, y1],
      [x2, y1],
      [x2, y2],
      [x1, y2],
      [x1, y1],
    ]),
  );
}

// `cursor`, if given, extends the polyline.
export function drawVertices(context, points, cursor) {
  drawGuide(context, createPolylinePath(cursor ? [...points, cursor] : points));
  for (const point of points) drawCircle(context, point, VERTEX_RADIUS / transform.zoom);
}

// A disc of `color` with `text` in it.
export function drawMarker(context, center, text, color) {
  context.save();
  context.translate(...center);
  context.scale(1 / transform.zoom, 1 / transform.zoom);
  context.beginPath();
  context.arc(0, 0, MARKER_RADIUS, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: color, strokeStyle: "white", lineWidth: 1.5 });
  context.fill();
  context.stroke();
  Object.assign(context, {
    fillStyle: "white",
    font: "600 12px system-ui",
    textAlign: "center",
    textBaseline: "middle",
  });
  context.fillText(text, 0, 1, 1.6 * MARKER_RADIUS);
  context.restore();
}
