// Converts pointer events into a gesture of the active tool, or into zoom and pan.
import { $ } from "/static/dom.js";
import { setCursorPosition } from "./rendering.js";
import { dispatch, editor, isAllowed } from "./state-machine.js";
import { computeDistance, getPointerPosition, panBy, toImageCoordinates, zoomBy } from "./viewport.js";

const WHEEL_ZOOM_RATE = 0.002;
const WHEEL_LINE_HEIGHT = 30;
const MAX_CLICK_DISTANCE = 8; // In CSS pixels.
const [LEFT_BUTTON, RIGHT_BUTTON] = [0, 2];
const toolLayer = $("#tool-layer");
const activePointers = new Map(); // Viewport positions by pointerId.
let gesture = null; // {tool, maskDocument, start} while the pointer is down for a tool. Otherwise a drag pans.
let isSpaceDown = false;
let firstClickTarget = null;

export const setSpaceDown = (isDown) => (isSpaceDown = isDown);

function callTool(handlerName, event) {
  if (gesture?.tool !== editor.tool || gesture.maskDocument !== editor.maskDocument) return;
  gesture.tool[handlerName]?.(toImageCoordinates(getPointerPosition(event)), event);
}

// Discards a stroke or box that the gesture began. A polygon's vertices are from earlier gestures.
function cancelGesture() {
  if (gesture?.tool.onPress && editor.state === "drawing") dispatch("endDraft");
  gesture = null;
}

toolLayer.onpointerdown = (event) => {
  const [{ tool, maskDocument }, start] = [editor, getPointerPosition(event)];
  toolLayer.setPointerCapture(event.pointerId);
  activePointers.set(event.pointerId, start);
  if (activePointers.size > 1) return cancelGesture(); // A pinch.
  const isToolButton = event.button === LEFT_BUTTON || (event.button === RIGHT_BUTTON && tool.isClickPrompt);
  const isToolAllowed = tool.onRelease && isAllowed(tool.isClickPrompt ? "click" : "draw");
  gesture = isToolButton && isToolAllowed && !isSpaceDown ? { tool, maskDocument, start } : null;
  callTool("onPress", event);
};

toolLayer.onpointermove = (event) => {
  const [previous, position] = [activePointers.get(event.pointerId), getPointerPosition(event)];
  setCursorPosition(position);
  if (!previous) return;
  activePointers.set(event.pointerId, position);
  if (gesture?.tool.isClickPrompt && computeDistance(position, gesture.start) > MAX_CLICK_DISTANCE)
    gesture = null;
  if (gesture) {
    const events = event.getCoalescedEvents?.() ?? [];
    for (const moveEvent of events.length ? events : [event]) callTool("onDrag", moveEvent);
    return;
  }
  const anchor = [...activePointers.values()].find((other) => other !== position);
  if (anchor)
    zoomBy((computeDistance(position, anchor) || 1) / (computeDistance(previous, anchor) || 1), anchor);
  panBy(...position.map((value, axis) => (value - previous[axis]) / activePointers.size));
};

toolLayer.onpointerup = (event) => {
  if (activePointers.delete(event.pointerId)) callTool("onRelease", event);
  gesture = null;
};
toolLayer.onpointercancel = (event) => activePointers.delete(event.pointerId) && cancelGesture();
toolLayer.onpointerleave = () => setCursorPosition(null);
toolLayer.oncontextmenu = (event) => event.preventDefault();
toolLayer.onwheel = (event) => {
  event.preventDefault();
  const deltaPixels = event.deltaY * (event.deltaMode ? WHEEL_LINE_HEIGHT : 1);
  zoomBy(Math.exp(-WHEEL_ZOOM_RATE * deltaPixels), getPointerPosition(event));
};

// A double click on a dialog's button ends on the image behind it. Only mouse events have the click count.
addEventListener("mousedown", ({ detail, target }) => {
  if (detail === 1) firstClickTarget = target;
  else if (target === toolLayer && firstClickTarget !== toolLayer) cancelGesture();
});
