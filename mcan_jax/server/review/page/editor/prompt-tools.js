// The tools that prompt the model: Click and Box. tools.js describes their interface.
import { $ } from "/static/dom.js";
import { postJson } from "../http.js";
import { state } from "../state.js";
import { showNotification } from "../ui.js";
import { createBorderAdjuster, createBoxAdjuster, createContourShape } from "./adjusters.js";
import { drawBox, drawMarker } from "./guides.js";
import { enqueueRequest } from "./outline-requests.js";
import { dispatch, editor } from "./state-machine.js";
import { transform } from "./viewport.js";

const MIN_BOX_SIZE = 8; // In CSS pixels.
const CLICK_HINT =
  "Click what is missing. Right-click what is too much, or the middle of an extra lesion to remove it.";
const UNSUPPORTED_HINT =
  "This model cannot follow clicks. Use Box, or a model that can, such as bundled-large.";
let preparedId = null;

// A click is [x, y, isPositive], with pixel indices.
const drawClick = (context, [x, y, isPositive]) =>
  drawMarker(context, [x + 0.5, y + 0.5], isPositive ? "+" : "−", isPositive ? "#0b6e63" : "#a42a22");

async function loadClickEdit(maskDocument, click) {
  const [{ image, mask }, [x, y, isPositive]] = [maskDocument, click];
  const clicks = [...mask.clicks, click];
  const { contours } = await postJson(`/api/images/${image.id}/click`, { shapes: mask.shapes, clicks });
  if (!contours.length) {
    const advice = isPositive
      ? "inside the outline. Click what is missing"
      : "outside the outline. Remove what is too much";
    return () => showNotification(`That point is already ${advice}.`);
  }
  const shapes = [...mask.shapes, createContourShape(contours, isPositive)];
  return () =>
    maskDocument.setShapes(shapes, { clicks, adjuster: createBorderAdjuster(image, shapes, [x, y]) });
}

export const clickTool = {
  get hint() {
    return state.supportsPoints === false ? UNSUPPORTED_HINT : CLICK_HINT;
  },
  isClickPrompt: true,
  onRelease(point, event) {
    if (state.supportsPoints === false) return showNotification(UNSUPPORTED_HINT);
    const [[x, y], { width, height }] = [point.map(Math.floor), editor.maskDocument.image];
    if (x < 0 || y < 0 || x >= width || y >= height) return;
    const hasModifier = event.button !== 0 || event.altKey || event.shiftKey || event.ctrlKey || event.metaKey;
    const click = [x, y, !hasModifier && $("input[name=click]:checked").value === "add"];
    enqueueRequest({
      load: (maskDocument) => loadClickEdit(maskDocument, click),
      draw: (context) => drawClick(context, click),
    });
  },
  draw(context) {
    if (!$("#mask-layer").hidden)
      for (const click of editor.maskDocument.mask.clicks) drawClick(context, click);
  },
};

async function loadBoxEdit(maskDocument, box, keepsRest) {
  const { image, mask } = maskDocument;
  const shapes = keepsRest ? mask.shapes : [];
  const { replacedContours, contoursByLevel } = await postJson(`/api/images/${image.id}/box`, { shapes, box });
  const keptShapes = replacedContours.length
    ? [...shapes, createContourShape(replacedContours, false)]
    : shapes;
  const adjuster = createBoxAdjuster(keptShapes, contoursByLevel);
  return () => {
    maskDocument.setShapes(adjuster.getShapes(0), { adjuster, clicks: [] });
    if (!contoursByLevel[0].length)
      showNotification("The model finds no lesion in this box. Try the slider, or draw it.");
  };
}

export const boxTool = {
  hint: "Drag a box round a lesion, and the model outlines it.",
  onPress: (point) => dispatch("draw", { draft: { points: [point, point] } }),
  onDrag: (point) => editor.draft && (editor.draft.points[1] = point),
  onRelease: () => editor.draft && boxTool.finish(),
  finish() {
    const [{ points }, { width, height }] = [editor.draft, editor.maskDocument.image];
    const [[left, right], [top, bottom]] = [width, height].map((size, axis) =>
      points.map((point) => Math.round(Math.max(0, Math.min(point[axis], size)))).sort((a, b) => a - b),
    );
    if (transform.zoom * Math.min(right - left, bottom - top) < MIN_BOX_SIZE) return dispatch("endDraft");
    const keepsRest = $("input[name=box]:checked").value === "add";
    enqueueRequest({
      load: (maskDocument) => loadBoxEdit(maskDocument, [left, top, right, bottom], keepsRest),
      draw: (context) => drawBox(context, points),
    });
  },
  draw: (context) => editor.draft && drawBox(context, editor.draft.points),
};

// The server decodes the image while the user aims. If that fails, the prompt itself reports the error.
editor.addEventListener("change", () => {
  const id = editor.maskDocument?.image.id;
  if (!id || id === preparedId || ![clickTool, boxTool].includes(editor.tool)) return;
  preparedId = id;
  postJson(`/api/images/${id}/prepare-prompts`).catch(() => {});
});
