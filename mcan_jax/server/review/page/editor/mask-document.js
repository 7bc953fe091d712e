// The editable state of one image, and its undo history. Every change is saved at once. A mask is a list of
// shapes. The server rasterizes the same list at the image's resolution, and measures the result.
import { enqueueEdit } from "../save-queue.js";
import { isReviewed } from "../state.js";
import { createBorderAdjuster, createSavedMaskAdjuster } from "./adjusters.js";

// A history entry is {mask, isCheckpoint, scaleEdit, dragId}, and a mask is {shapes, adjuster, levelOffset,
// clicks, isAccepted}. Both are immutable. A checkpoint is the state as opened or as closed.
export class MaskDocument {
  constructor({ runs, ...image }, onChange) {
    this.image = image; // From the latest server response.
    this.isRejected = false; // Whether the server has refused the last edit.
    const shapes = [{ kind: "saved", runs }];
    const adjuster = createSavedMaskAdjuster(image, shapes);
    const mask = { shapes, adjuster, levelOffset: 0, clicks: [], isAccepted: isReviewed(image) };
    this.history = [{ mask, isCheckpoint: true }];
    this.historyIndex = 0;
    this.onChange = onChange;
  }

  get mask() {
    return this.history[this.historyIndex].mask;
  }

  get checkpointMask() {
    return this.history.findLast((entry, index) => entry.isCheckpoint && index <= this.historyIndex).mask;
  }

  // `fields` override the mask's `adjuster` and `clicks`.
  setShapes(shapes, fields = {}) {
    this.#pushEntry({ mask: { ...this.#createMask(shapes), ...fields } });
    this.#saveMask();
  }

  // The adjuster must be loaded. Calls with the same `dragId` are one undo step.
  setLevelOffset(levelOffset, dragId) {
    const mask = { ...this.mask, levelOffset, shapes: this.mask.adjuster.getShapes(levelOffset) };
    this.#pushEntry({ mask, dragId }, { amend: this.history[this.historyIndex].dragId === dragId });
    this.#saveMask();
  }

  accept() {
    // An edited mask already counts as reviewed, so a separate undo step would change nothing.
    const entry = this.history[this.historyIndex];
    const amend = this.mask.isAccepted || this.mask.shapes !== this.history[0].mask.shapes;
    this.#pushEntry(
      { ...(amend && entry), mask: { ...this.mask, isAccepted: true }, isCheckpoint: true },
      { amend },
    );
    enqueueEdit(this.image, "accept");
  }

  acceptAsEmpty() {
    this.#pushEntry({ mask: { ...this.#createMask([]), clicks: [], isAccepted: true }, isCheckpoint: true });
    this.#saveMask();
  }

  markCheckpoint() {
    this.history[this.historyIndex] = { ...this.history[this.historyIndex], isCheckpoint: true };
  }

  revertToCheckpoint() {
    this.#pushEntry({ mask: this.checkpointMask, isCheckpoint: true });
    this.#saveMask();
  }

  // `sources` are the scale sources that the edit may change.
  editScale(action, body, sources) {
    const scalesBefore = Object.fromEntries(
      sources.map((source) => [source, this.image.scales[source] ?? null]),
    );
    this.#pushEntry({ mask: this.mask, scaleEdit: { action, body, scalesBefore } });
    enqueueEdit(this.image, action, body);
  }

  undo() {
    if (!this.historyIndex) return;
    const { scaleEdit } = this.history[this.historyIndex--];
    if (scaleEdit) enqueueEdit(this.image, "restore-scales", { scales: scaleEdit.scalesBefore });
    else this.#saveMask();
  }

  redo() {
    if (!this.history[this.historyIndex + 1]) return;
    const { scaleEdit } = this.history[++this.historyIndex];
    if (scaleEdit) enqueueEdit(this.image, scaleEdit.action, scaleEdit.body);
    else this.#saveMask();
  }

  #createMask(shapes) {
    return { ...this.mask, shapes, adjuster: createBorderAdjuster(this.image, shapes), levelOffset: 0 };
  }

  #pushEntry(entry, { amend = false } = {}) {
    if (!amend) this.historyIndex += 1;
    this.history.splice(this.historyIndex, Infinity, entry);
  }

  #saveMask() {
    enqueueEdit(this.image, "correct", { shapes: this.mask.shapes, accept: this.mask.isAccepted });
    this.onChange();
  }
}
