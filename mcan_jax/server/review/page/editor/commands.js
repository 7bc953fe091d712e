// The editor's commands, which its buttons and keyboard shortcuts share.
import { $ } from "/static/dom.js";
import { listUpcomingImages, reviewQueue } from "../navigation.js";
import { showNotification } from "../ui.js";
import { closeEditor, getCurrentId, openEditor } from "./editor.js";
import { enqueueRequest } from "./outline-requests.js";
import { dispatch, editor, isAllowed } from "./state-machine.js";
import { finishDraft } from "./tools.js";
import { removeSkippedEdit, storeSkippedEdit } from "./unapplied-edits.js";

const backStack = []; // Image ids.
let sliderDragId = 0;

function openNextImage() {
  reviewQueue.visitedIds.add(getCurrentId());
  backStack.push(getCurrentId());
  $("#previous").disabled = false;
  const [next] = listUpcomingImages();
  location.hash = next ? `#image/${next.id}` : "";
  if (next) openEditor(next.id);
  else closeEditor();
}

export function openPreviousImage() {
  if (!backStack.length) return;
  const id = backStack.pop();
  $("#previous").disabled = !backStack.length;
  location.hash = `#image/${id}`;
  openEditor(id);
}

// A verdict applies only to an outline that the user has seen, so with a draft it just finishes the draft.
function giveVerdict(applyVerdict) {
  if (dispatch("judge")) {
    applyVerdict(editor.maskDocument);
    removeSkippedEdit(getCurrentId());
    openNextImage();
  } else if (editor.state === "waiting") {
    showNotification("The outline is about to change. Wait for it, and then decide.");
  } else if (editor.state === "drawing" && finishDraft()) {
    showNotification("Check the outline, and then decide.");
  }
}

export const acceptMask = () => giveVerdict((maskDocument) => maskDocument.accept());

export const markNoLesion = () => giveVerdict((maskDocument) => maskDocument.acceptAsEmpty());

// Skip is no verdict, so it restores the image's mask and status. The edits can be applied again later.
export function skipImage() {
  if (editor.state === "closed") return;
  finishDraft({ isQuiet: true });
  const { maskDocument } = editor;
  if (maskDocument && maskDocument.mask.shapes !== maskDocument.checkpointMask.shapes) {
    showNotification(`${maskDocument.image.name} is left as it was. Open it again to apply your changes.`);
    storeSkippedEdit(maskDocument.image, maskDocument.mask.shapes);
    maskDocument.revertToCheckpoint();
  }
  openNextImage();
}

// Discards the draft, or cancels the pending requests.
export function cancelPendingEdit() {
  if (editor.state === "drawing") dispatch("endDraft");
  else if (editor.state === "waiting") dispatch("settle");
}

// In a polygon it removes the last vertex, and any other unfinished edit is cancelled.
export function undoEdit() {
  const { draft } = editor;
  if (dispatch("edit")) {
    editor.maskDocument.undo();
  } else if (draft?.hasVertices && draft.points.length > 1) {
    dispatch("draw", { draft: { ...draft, points: draft.points.slice(0, -1) } });
  } else {
    cancelPendingEdit();
  }
}

export const redoEdit = () => dispatch("edit") && editor.maskDocument.redo();

function applySliderValue() {
  const [levelOffset, dragId] = [-$("#slider").valueAsNumber, sliderDragId];
  if (isAllowed("edit") && editor.maskDocument.mask.adjuster.getShapes) {
    editor.maskDocument.setLevelOffset(levelOffset, dragId);
    return;
  }
  enqueueRequest({
    async load(maskDocument) {
      const { adjuster } = maskDocument.mask;
      if (!adjuster.getShapes) await adjuster.load();
      return () => maskDocument.setLevelOffset(levelOffset, dragId);
    },
  });
}

// The second click of a double click would act on the next image.
const ignoreRepeatedClicks = (command) => (event) => event.detail > 1 || command();
$("#accept").onclick = ignoreRepeatedClicks(acceptMask);
$("#no-lesion").onclick = ignoreRepeatedClicks(markNoLesion);
$("#skip").onclick = ignoreRepeatedClicks(skipImage);
$("#previous").onclick = openPreviousImage;
$("#undo").onclick = undoEdit;
$("#redo").onclick = redoEdit;
$("#slider").oninput = applySliderValue;
$("#slider").onchange = () => (sliderDragId += 1);
