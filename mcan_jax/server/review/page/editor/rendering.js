// Schedules the rendering of the mask layer and the tool layer.
import { $ } from "/static/dom.js";
import { drawMarker } from "./guides.js";
import { renderMask } from "./mask-layer.js";
import { drawPendingRequests } from "./outline-requests.js";
import { editor } from "./state-machine.js";
import { resetContext, toImageCoordinates, transform } from "./viewport.js";

const LESION_MARKER_COLORS = { outlined: "#17242a", excluded: "#a85a0a" };
let cursorPosition = null;
let animationFrameId = 0;
let isMaskDirty = false;
let renderedMaskInputs = [];

// Numbers the lesions as the panel's table does, at the corner of each one's bounding box.
function drawLesionNumbers(context, { lesions }) {
  if (lesions.length < 2 || $("#mask-layer").hidden) return;
  for (const [index, { left, top, isInMask }] of lesions.entries()) {
    drawMarker(context, [left, top], index + 1, LESION_MARKER_COLORS[isInMask ? "outlined" : "excluded"]);
  }
}

function renderLayers() {
  const { maskDocument, draft, tool } = editor;
  const draftStroke = draft?.kind === "stroke" ? draft : null;
  const maskInputs = [maskDocument?.mask.shapes, draftStroke, draftStroke?.points.length, tool.showsFill];
  if (isMaskDirty || maskInputs.some((input, index) => input !== renderedMaskInputs[index])) {
    renderMask(maskDocument, draftStroke, tool.showsFill);
  }
  [animationFrameId, isMaskDirty, renderedMaskInputs] = [0, false, maskInputs];
  const context = resetContext($("#tool-layer"));
  if (!maskDocument) return;
  drawLesionNumbers(context, maskDocument.image);
  tool.draw?.(context, cursorPosition && toImageCoordinates(cursorPosition));
  drawPendingRequests(context);
}

// Coalesces any number of calls into one render per animation frame.
export function scheduleRender() {
  animationFrameId ||= requestAnimationFrame(renderLayers);
}

// `position` is in viewport coordinates, or null if the pointer is outside the viewport.
export function setCursorPosition(position) {
  cursorPosition = position;
  scheduleRender();
}

export function setMaskHidden(isHidden) {
  $("#hide-mask").ariaPressed = $("#mask-layer").hidden = isHidden;
  scheduleRender();
}

editor.addEventListener("change", scheduleRender);
transform.addEventListener("change", () => {
  isMaskDirty = true;
  scheduleRender();
});
$("#hide-mask").onclick = () => setMaskHidden(!$("#mask-layer").hidden);
