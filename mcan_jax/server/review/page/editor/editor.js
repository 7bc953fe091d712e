// Opens an image in the editor, and keeps it synchronized with the server.
import { $ } from "/static/dom.js";
import { listUpcomingImages, reviewQueue } from "../navigation.js";
import { hasPendingEdits, isMaskEdit, saveQueue } from "../save-queue.js";
import { findImage, refreshState, state, stateEvents } from "../state.js";
import { showNotification } from "../ui.js";
import { invalidateDetails, loadDetails, loadPreview, prefetchImage } from "./image-cache.js";
import { MaskDocument } from "./mask-document.js";
import { renderPanel } from "./panel.js";
import { setMaskHidden } from "./rendering.js";
import { dispatch, editor, emitChange, isAllowed } from "./state-machine.js";
import { finishDraft } from "./tools.js";
import { renderUnappliedEdits, storeRejectedEdit } from "./unapplied-edits.js";
import { showImage } from "./viewport.js";

const MAX_CACHED_DOCUMENTS = 30;
const PREFETCH_COUNT = 2;
const MASK_FIELDS = ["checksum", "status"];
const SYNCHRONIZED_FIELDS = [...MASK_FIELDS, "mmPerPixel", "scaleSource"];
const documentCache = new Map(); // By image id, so that the undo history survives navigation.
let currentId = null;
let loadError = null;

export const getCurrentId = () => currentId;

const hasEqualFields = (first, second, fields) => fields.every((field) => first[field] === second[field]);

function renderEditor() {
  $("#editor").dataset.state = editor.state;
  renderUnappliedEdits(currentId);
  renderPanel(findImage(currentId)?.name);
  const message = { loading: "Loading…", failed: loadError?.message, waiting: "Outlining… Esc cancels." }[
    editor.state
  ];
  $("#viewport-message").hidden = !message;
  $("#viewport-message").textContent = message ?? "";
}

function onMaskChange() {
  setMaskHidden(false);
  emitChange();
}

function showDocument(maskDocument, preview) {
  if (!dispatch("show", { maskDocument })) return;
  documentCache.delete(currentId);
  documentCache.set(currentId, maskDocument);
  if (documentCache.size > MAX_CACHED_DOCUMENTS) documentCache.delete(documentCache.keys().next().value);
  showImage(maskDocument.image, preview);
  onMaskChange(); // A mask must be visible before it can be accepted.
  const { adjuster } = maskDocument.mask;
  if (!adjuster.getShapes) adjuster.load().catch(() => {}); // The slider retries, and reports the error.
}

async function prefetchUpcomingImages(id) {
  for (const image of listUpcomingImages(id).slice(0, PREFETCH_COUNT)) {
    if (id === currentId) await prefetchImage(image.id);
  }
}

async function loadImage(id) {
  const imageBefore = documentCache.get(id)?.image;
  try {
    const [details, preview] = await Promise.all([loadDetails(id), loadPreview(id)]);
    if (id !== currentId) return;
    let maskDocument = documentCache.get(id);
    if (!maskDocument && hasPendingEdits(id)) return; // Edits from before a page reload are in flight.
    // If an edit is pending, or was saved during the request, the document is newer than `details`.
    const isNewer = hasPendingEdits(id) || (maskDocument && maskDocument.image !== imageBefore);
    if (!isNewer && maskDocument && hasEqualFields(maskDocument.image, details, MASK_FIELDS)) {
      maskDocument.image = details;
    } else if (!isNewer) maskDocument = null;
    if (!maskDocument || (maskDocument.isRejected && !hasPendingEdits(id))) {
      maskDocument = new MaskDocument(details, onMaskChange);
    }
    if (maskDocument === editor.maskDocument) emitChange();
    else showDocument(maskDocument, preview);
    prefetchUpcomingImages(id);
  } catch (error) {
    if (id !== currentId) return;
    loadError = error;
    if (!dispatch("fail") && error.status) showNotification(error.message);
  }
}

function reloadImage() {
  invalidateDetails(currentId);
  loadImage(currentId);
}

// A rejected document shows a mask that is not the saved one, so it is discarded as soon as no draft is open.
function discardRejectedDocument() {
  if (editor.maskDocument?.isRejected && !hasPendingEdits(currentId) && dispatch("reload")) reloadImage();
}

export function openEditor(id) {
  if (id === currentId) return;
  closeEditor();
  currentId = id;
  dispatch("open");
  loadImage(id);
}

export function closeEditor() {
  if (!currentId) return;
  finishDraft({ isQuiet: true });
  // Applying the response later would save an outline that the user has not seen.
  if (editor.state === "waiting") {
    const { name } = editor.maskDocument.image;
    showNotification(`Your last change to ${name} was cancelled: you left before its outline came.`);
  }
  editor.maskDocument?.markCheckpoint(); // Skip on a later visit must not revert this visit's saved edits.
  invalidateDetails(currentId);
  currentId = null;
  dispatch("close");
  showImage(null);
}

editor.addEventListener("change", () => {
  discardRejectedDocument();
  renderEditor();
});
saveQueue.addEventListener("change", emitChange);
saveQueue.addEventListener("saved", ({ detail: { edit, image } }) => {
  const maskDocument = documentCache.get(image.id);
  // The response to a scale edit may describe another tab's mask, which this document does not contain.
  if (maskDocument && (isMaskEdit(edit) || hasEqualFields(image, maskDocument.image, MASK_FIELDS))) {
    maskDocument.image = image;
  }
  invalidateDetails(image.id);
  if (image.id === currentId && !editor.maskDocument) reloadImage();
  if (!hasPendingEdits(image.id)) refreshState();
});
saveQueue.addEventListener("rejected", ({ detail: { edit, error } }) => {
  const maskDocument = documentCache.get(edit.id);
  if (maskDocument && isMaskEdit(edit)) maskDocument.isRejected = true;
  reviewQueue.visitedIds.delete(edit.id);
  invalidateDetails(edit.id);
  if (edit.id === currentId && !editor.maskDocument) reloadImage();
  storeRejectedEdit(edit, error);
});

// Another tab, another command or a new model may have changed the current image's record.
stateEvents.addEventListener("change", () => {
  renderEditor();
  if (state.connectionError || !isAllowed("show") || hasPendingEdits(currentId)) return;
  const [remote, local] = [findImage(currentId), editor.maskDocument?.image];
  const isStale = remote && local && !hasEqualFields(remote, local, SYNCHRONIZED_FIELDS);
  const shouldRetry = editor.state === "failed" && (!loadError.status || (loadError.status === 404 && remote));
  if (isStale || shouldRetry) reloadImage();
  else if (local) prefetchUpcomingImages(currentId); // New predictions may have changed the order.
});

addEventListener(
  "beforeunload",
  (event) => ["drawing", "waiting"].includes(editor.state) && event.preventDefault(),
);
