// The editor's keyboard shortcuts, and the dialog that lists them.
import { $, createElement } from "/static/dom.js";
import {
  acceptMask,
  cancelPendingEdit,
  markNoLesion,
  openPreviousImage,
  redoEdit,
  skipImage,
  undoEdit,
} from "./commands.js";
import { setSpaceDown } from "./pointer.js";
import { dispatch, editor, isAllowed } from "./state-machine.js";
import { finishDraft, selectTool } from "./tools.js";
import { panBy } from "./viewport.js";

const PAN_STEP = 60; // In CSS pixels.

const bindClick = (selector) => () => $(selector).click();
const bindTool = (name) => () => selectTool(name);
const bindPan = (x, y) => () => panBy(-PAN_STEP * x, -PAN_STEP * y);

const bindSliderStep = (selector, stepCount) => () => {
  const slider = $(selector);
  const valueBefore = slider.value;
  if (!slider.disabled) slider.stepUp(stepCount);
  if (slider.value !== valueBefore)
    for (const type of ["input", "change"]) slider.dispatchEvent(new Event(type));
};

// While a draft exists, Enter and Backspace act on it instead of navigating.
const bindByDraft = (draftHandler, defaultHandler) => () => (editor.draft ? draftHandler() : defaultHandler());

// Each entry has the displayed keys, the description, and the handlers by key name.
const SHORTCUTS = [
  ["Enter", "Accept and go to the next", { enter: bindByDraft(finishDraft, acceptMask) }],
  ["N", "No lesion", { n: markNoLesion }],
  ["S", "Skip", { s: skipImage }],
  ["Backspace", "Back to the image before", { backspace: bindByDraft(undoEdit, openPreviousImage) }],
  [
    "← →",
    "Tighter, wider",
    { arrowleft: bindSliderStep("#slider", -1), arrowright: bindSliderStep("#slider", 1) },
  ],
  ["V C X", "Move, click, box", { v: bindTool("move"), c: bindTool("click"), x: bindTool("box") }],
  ["B E", "Brush, eraser", { b: bindTool("brush"), e: bindTool("eraser") }],
  ["P M", "Polygon, scale", { p: bindTool("polygon"), m: bindTool("scale") }],
  [
    "[ ]",
    "Smaller brush, larger brush",
    { "[": bindSliderStep("#brush-size", -3), "]": bindSliderStep("#brush-size", 3) },
  ],
  ["Esc", "Drop what you are drawing", { escape: cancelPendingEdit }],
  ["Ctrl+Z Ctrl+Y", "Undo, redo", { "ctrl+z": undoEdit, "ctrl+y": redoEdit, "ctrl+shift+z": redoEdit }],
  ["H", "Hide or show the outline", { h: bindClick("#hide-mask") }],
  [
    "+ − F",
    "Zoom in, zoom out, whole image",
    {
      "+": bindClick("#zoom-in"),
      "=": bindClick("#zoom-in"),
      "-": bindClick("#zoom-out"),
      f: bindClick("#zoom-fit"),
    },
  ],
  [
    "Shift+arrows",
    "Pan the image",
    {
      "shift+arrowleft": bindPan(-1, 0),
      "shift+arrowright": bindPan(1, 0),
      "shift+arrowup": bindPan(0, -1),
      "shift+arrowdown": bindPan(0, 1),
    },
  ],
  ["Space", "Hold to drag the image with any tool", { " ": () => setSpaceDown(true) }],
  ["G", "Gallery", { g: bindClick("#open-gallery") }],
  ["?", "This list", { "?": bindClick("#open-shortcuts") }],
];
const HANDLERS = Object.assign({}, ...SHORTCUTS.map(([, , handlers]) => handlers));
const NON_REPEATING_KEYS = ["enter", "n", "s", "backspace"]; // Auto-repeat would reach other images.

for (const [keys, description] of SHORTCUTS) {
  const keyElements = keys.split(" ").flatMap((key) => [" ", createElement("kbd", {}, key)]);
  const row = createElement(
    "div",
    {},
    createElement("dt", {}, description),
    createElement("dd", {}, ...keyElements),
  );
  $("#shortcuts dl").append(row);
}

function getKeyName(event) {
  const key = event.key?.toLowerCase() ?? ""; // Autofill sends keydown events without a key.
  if (event.altKey && !event.ctrlKey && !"[]".includes(key)) return ""; // Some layouts need Alt for brackets.
  if (event.metaKey || (event.ctrlKey && !event.altKey)) return `ctrl+${event.shiftKey ? "shift+" : ""}${key}`;
  return event.shiftKey && key.startsWith("arrow") ? `shift+${key}` : key;
}

addEventListener("keydown", (event) => {
  const keyName = getKeyName(event);
  if (editor.state === "closed" || !Object.hasOwn(HANDLERS, keyName)) return;
  if ($("dialog[open]")) {
    // Enter may close the dialog, and a second press must not accept the mask behind it.
    if (keyName === "enter" && isAllowed("edit")) dispatch("settle");
    return;
  }
  if (event.repeat && NON_REPEATING_KEYS.includes(keyName)) return event.preventDefault();
  // A focused control keeps its native keys.
  if (["enter", " "].includes(keyName) && event.target.matches("button, a, summary")) return;
  if (keyName.startsWith("arrow") && event.target.matches("input")) return;
  event.preventDefault();
  HANDLERS[keyName]();
});
addEventListener("keyup", (event) => event.key === " " && setSpaceDown(false));
addEventListener("blur", () => setSpaceDown(false));

// A control loses focus after a click, or after its dialog closes, so that Enter accepts instead of activating
// it again.
function releaseFocus() {
  if (editor.state !== "closed" && !$("dialog[open]")) document.activeElement.blur();
}
addEventListener("click", (event) => event.detail > 0 && releaseFocus());
// Unlike the "close" event, a mutation is reported before the next key press.
new MutationObserver(
  (mutations) => mutations.some(({ target }) => target.matches("dialog")) && releaseFocus(),
).observe(document.body, { subtree: true, attributeFilter: ["open"] });
