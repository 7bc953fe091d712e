// The editing tools. Each has a `hint`, and may define:
//   onPress, onDrag, onRelease  Receive a point in image coordinates, and the pointer event.
//   finish                      Ends `editor.draft` and keeps its work, unless the draft is too incomplete.
//   draw                        Receives the tool layer's context, and the cursor in image coordinates or null.
import { $, $$ } from "/static/dom.js";
import { showNotification } from "../ui.js";
import { drawCircle, drawVertices } from "./guides.js";
import { boxTool, clickTool } from "./prompt-tools.js";
import { openScaleDialog } from "./scale.js";
import { dispatch, editor, emitChange } from "./state-machine.js";
import { computeDistance, transform } from "./viewport.js";

// In CSS pixels.
const HIT_TOLERANCE = 8;
const MIN_STROKE_STEP = 1.5;

const MAX_BRUSH_RADIUS = 5000; // In image pixels. The server enforces the same limit.

const computeScreenDistance = (first, second) => transform.zoom * computeDistance(first, second);
const isHit = (point, vertex) => computeScreenDistance(point, vertex) < HIT_TOLERANCE;
const getBrushRadius = () => Math.min($("#brush-size").valueAsNumber / transform.zoom, MAX_BRUSH_RADIUS);
const getDraftPoints = () => editor.draft?.points ?? [];
const addVertex = (point) =>
  dispatch("draw", { draft: { hasVertices: true, points: [...getDraftPoints(), point] } });

function createBrushTool(isForeground, hint) {
  return {
    hint,
    showsFill: true,
    onPress(point) {
      dispatch("draw", {
        draft: { kind: "stroke", points: [point], radius: getBrushRadius(), is_foreground: isForeground },
      });
    },
    onDrag(point) {
      const points = getDraftPoints();
      if (points.length && computeScreenDistance(point, points.at(-1)) >= MIN_STROKE_STEP) points.push(point);
    },
    onRelease: () => finishDraft(),
    finish() {
      const { maskDocument, draft } = editor;
      maskDocument.setShapes([...maskDocument.mask.shapes, draft]);
      dispatch("endDraft");
    },
    draw: (context, cursor) => cursor && drawCircle(context, cursor, getBrushRadius()),
  };
}

const polygonTool = {
  hint: "Click the corners, and then the first one again.",
  showsFill: true,
  onRelease(point) {
    const points = getDraftPoints();
    if (points.length && [points[0], points.at(-1)].some((vertex) => isHit(point, vertex)))
      polygonTool.finish();
    else addVertex(point);
  },
  finish() {
    const [{ maskDocument }, points] = [editor, getDraftPoints()];
    if (points.length < 3) return;
    const mode = $("input[name=polygon]:checked").value;
    const keptShapes = mode === "replace" ? [] : maskDocument.mask.shapes;
    maskDocument.setShapes([...keptShapes, { kind: "polygon", points, is_foreground: mode !== "subtract" }]);
    dispatch("settle");
  },
  draw: (context, cursor) => editor.draft && drawVertices(context, editor.draft.points, cursor),
};

let measuredSegment = null; // While the scale dialog is open.
const scaleTool = {
  hint: "Click two marks on the ruler in the image, as far apart as you can.",
  async onRelease(point) {
    const [start] = getDraftPoints();
    if (!start) return addVertex(point);
    if (isHit(point, start)) return;
    measuredSegment = [start, point];
    dispatch("endDraft");
    // A scale is in millimetres per pixel width, and a DICOM file's pixels need not be square.
    const { pixelAspectRatio } = editor.maskDocument.image;
    const length = computeDistance(...measuredSegment.map(([x, y]) => [x, y * pixelAspectRatio]));
    await openScaleDialog(editor.maskDocument, length);
    measuredSegment = null;
    emitChange();
  },
  finish: () => dispatch("endDraft"),
  draw(context, cursor) {
    if (editor.draft) drawVertices(context, editor.draft.points, cursor);
    else if (measuredSegment) drawVertices(context, measuredSegment);
  },
};

const TOOLS = {
  move: { hint: "Drag to move the image, and scroll to zoom." },
  click: clickTool,
  box: boxTool,
  brush: createBrushTool(true, "Paint what belongs to the lesion."),
  eraser: createBrushTool(false, "Rub out what is not lesion."),
  polygon: polygonTool,
  scale: scaleTool,
};

// Finishes the draft, if any. Returns false if it is still open, and then asks the user, unless `isQuiet`.
export function finishDraft({ isQuiet = false } = {}) {
  if (editor.draft) editor.tool.finish();
  if (editor.draft && !isQuiet)
    showNotification("The polygon needs three corners. Add them, or press Undo to remove it.");
  return !editor.draft;
}

export function selectTool(name) {
  if (editor.tool === TOOLS[name] || !finishDraft()) return;
  editor.tool = TOOLS[name];
  $("#viewport").dataset.tool = name;
  for (const button of $$("#tools [data-tool]")) button.ariaPressed = button.dataset.tool === name;
  for (const option of $$("#tool-options [data-for]"))
    option.hidden = !option.dataset.for.split(" ").includes(name);
  emitChange();
}

for (const button of $$("#tools [data-tool]")) button.onclick = () => selectTool(button.dataset.tool);
$("#set-scale").onclick = () => selectTool("scale");
selectTool("move");
