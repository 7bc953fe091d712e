// An adjuster computes a mask's shapes at each position of the slider. It has a `hint`, and
// `getShapes(levelOffset)` once `load()` has resolved. A positive `levelOffset` tightens the mask, and 0 leaves
// it exactly as it was.
import { postJson } from "../http.js";
import { loadLevelContours } from "./image-cache.js";

const BORDER_OFFSET_PER_LEVEL = 0.03; // As a fraction of the square root of a lesion's area.
const MAX_BORDER_OFFSET = 5000; // In image pixels. The server enforces the same limit.
const AREA_TOLERANCE = 0.001;

export const createContourShape = (contours, isForeground) => ({
  kind: "contours",
  contours,
  is_foreground: isForeground,
});

const isDrawing = (shape) => shape.kind === "stroke" || shape.kind === "polygon";

function createLazyAdjuster(shapes, hint, loadShapeGetter) {
  let promise = null;
  const adjuster = { hint, getShapes: null };
  adjuster.load = async () => {
    try {
      const getShapes = await (promise ??= loadShapeGetter());
      adjuster.getShapes = (levelOffset) => (levelOffset ? getShapes(levelOffset) : shapes);
    } finally {
      promise = null;
    }
  };
  return adjuster;
}

function findNearestLesion(lesions, [x, y]) {
  const distances = lesions.map(({ borders }) =>
    borders
      .flat()
      .reduce((minimum, vertex) => Math.min(minimum, Math.hypot(vertex[0] - x, vertex[1] - y)), Infinity),
  );
  return lesions[distances.indexOf(Math.min(...distances))];
}

// Returns a band along the borders of `lesions`. It spares their holes, and what the user has drawn in
// `shapes`.
function createBorderBand(shapes, lesions, levelOffset) {
  const isForeground = levelOffset < 0;
  const strokes = lesions.flatMap(({ area, borders }) => {
    const radius = Math.min(
      Math.abs(levelOffset) * BORDER_OFFSET_PER_LEVEL * Math.sqrt(area),
      MAX_BORDER_OFFSET,
    );
    return borders.map((points) => ({ kind: "stroke", points, radius, is_foreground: true }));
  });
  const holes = lesions.flatMap((lesion) => lesion.holes.map((points) => ({ kind: "polygon", points })));
  const drawings = shapes.filter((shape) => isDrawing(shape) && shape.is_foreground !== isForeground);
  const spared = [...(isForeground ? holes : []), ...drawings].map((shape) => ({
    ...shape,
    is_foreground: false,
  }));
  return { kind: "stencil", shapes: [...strokes, ...spared], is_foreground: isForeground };
}

async function loadBorderOffsets(image, shapes, focusPoint) {
  let lesions = await postJson(`/api/images/${image.id}/borders`, { shapes });
  if (focusPoint && lesions.length) lesions = [findNearestLesion(lesions, focusPoint)];
  return (levelOffset) =>
    lesions.length ? [...shapes, createBorderBand(shapes, lesions, levelOffset)] : shapes;
}

// Moves the borders of the mask that `shapes` draw: of all its lesions, or of the one nearest to `focusPoint`.
export function createBorderAdjuster(image, shapes, focusPoint = null) {
  let hint = shapes.some(isDrawing) ? "What you drew or erased stays." : "";
  if (focusPoint) hint = "This moves the outline at your last click.";
  return createLazyAdjuster(shapes, hint, () => loadBorderOffsets(image, shapes, focusPoint));
}

// For a mask as it was opened. The model's levels apply only if it is the mask of the model in use.
export function createSavedMaskAdjuster(image, shapes) {
  return createLazyAdjuster(shapes, "", async () => {
    const levels = image.status === "corrected" ? null : await loadLevelContours(image.id);
    const { area } = image.properties;
    if (!levels || Math.abs(levels.area - area) > AREA_TOLERANCE * area)
      return loadBorderOffsets(image, shapes);
    return (levelOffset) => [createContourShape(levels.contoursByLevel[levelOffset], true)];
  });
}

export function createBoxAdjuster(keptShapes, contoursByLevel) {
  return {
    hint: "This moves the outline in your last box.",
    getShapes: (levelOffset) => [...keptShapes, createContourShape(contoursByLevel[levelOffset], true)],
  };
}
