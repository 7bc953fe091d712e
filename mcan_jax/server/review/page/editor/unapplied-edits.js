// Keeps and lists the edits that are not in the saved mask: the server rejected them, or the image was skipped.
// They are in localStorage, so they outlast the tab.
import { $, createElement } from "/static/dom.js";
import { findImage } from "../state.js";
import { showNotification } from "../ui.js";
import { dispatch, editor, emitChange, isAllowed } from "./state-machine.js";

const KEY_PREFIX = "unappliedEdit ";
const notice = $("#unapplied-edits");
// Each edit is {key, id, message, isSkipped, shapes, extendsSavedMask}. `shapes` may be null.
let edits = readEdits();
let lastRenderKey = "";
$("main").before(notice); // It is shown in every view.

function readEdits() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(KEY_PREFIX));
  return keys.sort().map((key) => ({ key, ...JSON.parse(localStorage.getItem(key)) }));
}

const getSkippedKey = (id) => `${KEY_PREFIX}${id} skipped`;

// Only the shapes on top of the saved mask are kept, so that they can be applied to a newer one.
function storeEdit(key, fields, shapes) {
  const extendsSavedMask = shapes?.[0]?.kind === "saved";
  if (extendsSavedMask) shapes = shapes.length > 1 ? shapes.slice(1) : null;
  try {
    localStorage.setItem(key, JSON.stringify({ ...fields, shapes, extendsSavedMask }));
  } catch (error) {
    showNotification(`${fields.message} The browser could not keep the changes: ${error.message}`);
  }
  refreshEdits();
}

function removeEdit(key) {
  localStorage.removeItem(key);
  refreshEdits();
}

function refreshEdits() {
  edits = readEdits();
  lastRenderKey = "";
  emitChange();
}

export function storeSkippedEdit({ id, name }, shapes) {
  const message = `You skipped ${name}, so your changes to it are not applied.`;
  storeEdit(getSkippedKey(id), { id, message, isSkipped: true }, shapes);
}

export const removeSkippedEdit = (id) => removeEdit(getSkippedKey(id));

// A later edit of the same mask contains the earlier ones, so it gets the same key.
export function storeRejectedEdit({ id, name, action, body }, error) {
  const cause = error.status === 409 ? "It was changed elsewhere, so look at it again." : error.message;
  const message = `Your ${action === "accept" ? "verdict on" : "change to"} ${name} was not saved. ${cause}`;
  if (error.status === 404) showNotification(message); // The notice lists only images that can be opened.
  storeEdit(`${KEY_PREFIX}${id} ${action} ${body.expected_checksum}`, { id, message }, body.shapes);
}

function applyEdit({ key, shapes, extendsSavedMask }) {
  if (!dispatch("edit")) return;
  const { maskDocument } = editor;
  maskDocument.setShapes(extendsSavedMask ? [...maskDocument.mask.shapes, ...shapes] : shapes);
  dispatch("settle");
  removeEdit(key);
}

function createRow(edit, isOpen) {
  const controls = [];
  if (!isOpen) {
    controls.push(createElement("a", { className: "button", href: `#image/${edit.id}` }, "Open"));
  } else if (edit.shapes) {
    const properties = { onclick: () => applyEdit(edit), disabled: !isAllowed("edit") };
    controls.push(createElement("button", properties, "Apply my changes"));
  }
  controls.push(
    createElement("button", { onclick: () => removeEdit(edit.key) }, edit.shapes ? "Discard" : "Dismiss"),
  );
  return createElement("li", {}, createElement("span", {}, edit.message), ...controls);
}

// A skipped edit is listed only while its image, `openId`, is open.
export function renderUnappliedEdits(openId) {
  const visibleEdits = edits.filter((edit) => edit.id === openId || (!edit.isSkipped && findImage(edit.id)));
  const renderKey = JSON.stringify([visibleEdits.map((edit) => edit.key), openId, isAllowed("edit")]);
  if (renderKey === lastRenderKey) return;
  lastRenderKey = renderKey;
  notice.hidden = !visibleEdits.length;
  notice.firstElementChild.replaceChildren(...visibleEdits.map((edit) => createRow(edit, edit.id === openId)));
}

addEventListener("storage", refreshEdits); // Another tab has changed them.
