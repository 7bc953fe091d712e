// The client's copy of the review state, polled from the server. `stateEvents` emits "change" after each poll.
import { createElement } from "/static/dom.js";
import { getJson, sleep } from "./http.js";
import { SORT_ORDERS, normalizeSearchText, viewOptions } from "./view-options.js";

const STARTUP_POLL_INTERVAL_MS = 150;
const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 15_000;
const STATUS_LABELS = {
  predicted: "To review",
  accepted: "Accepted",
  corrected: "Corrected",
  no_lesion: "No lesion",
  unreadable: "Unreadable mask",
};

export const state = {
  images: [], // In the order that the user has chosen, as are `removedImages`.
  removedImages: [],
  hiddenCount: 0, // Of the records that the page cannot show.
  serverErrors: [],
  uploadErrors: [],
  get errors() {
    return [...this.serverErrors, ...this.uploadErrors];
  },
  cursor: "",
  isLoading: true, // Whether more pages of records are to come.
  isBusy: true,
  connectionError: "",
};
export const stateEvents = new EventTarget();
const imagesByRecordId = new Map();
const hiddenRecordIds = new Set();

// An image id is "RECORD_ID-IMAGE_CHECKSUM".
const getRecordId = (imageId) => Number.parseInt(imageId);

export function findImage(id) {
  const image = imagesByRecordId.get(getRecordId(id));
  return image?.id === id ? image : undefined;
}

export const isReviewed = (image) => ["accepted", "corrected", "no_lesion"].includes(image.status);

export function createStatusBadge(image) {
  if (image.isRemoved) return createElement("span", { className: "badge removed" }, "Removed");
  const isFlagged = image.status === "predicted" && image.isFlagged;
  const label = isFlagged ? "Look closely" : STATUS_LABELS[image.status];
  return createElement("span", { className: `badge ${isFlagged ? "flagged" : image.status}` }, label);
}

// Starting from the previous order makes a sort after a few changes linear in the image count.
export function sortImages(changedImages = []) {
  const isCurrent = (image) => imagesByRecordId.get(image.recordId) === image;
  const images = [...state.images, ...state.removedImages, ...changedImages].filter(isCurrent);
  const compare = SORT_ORDERS[viewOptions.sortOrder];
  images.sort((a, b) => compare(a, b) || a.recordId - b.recordId);
  state.images = images.filter((image) => !image.isRemoved);
  state.removedImages = images.filter((image) => image.isRemoved);
}

// The server sends all records in pages, the first with `isSnapshot`, and then those that changed after `state.cursor`.
function applyChanges(changes) {
  const staleIds = [...changes.hiddenRecordIds, ...changes.deletedRecordIds];
  state.isLoading = changes.hasMore;
  if (changes.isSnapshot) {
    imagesByRecordId.clear();
    hiddenRecordIds.clear();
  } else if (!changes.images.length && !staleIds.length) return;
  for (const recordId of staleIds) {
    imagesByRecordId.delete(recordId);
    hiddenRecordIds.delete(recordId);
  }
  for (const recordId of changes.hiddenRecordIds) hiddenRecordIds.add(recordId);
  for (const image of changes.images) {
    Object.assign(image, { recordId: getRecordId(image.id), searchText: normalizeSearchText(image.name) });
    imagesByRecordId.set(image.recordId, image);
    hiddenRecordIds.delete(image.recordId);
  }
  sortImages(changes.images);
  state.hiddenCount = hiddenRecordIds.size;
}

async function fetchState() {
  try {
    const url = `/api/state?cursor=${encodeURIComponent(state.cursor)}`;
    const { changes, errors, ...fields } = await getJson(url, { timeoutMs: POLL_TIMEOUT_MS });
    applyChanges(changes);
    Object.assign(state, fields, { serverErrors: errors, connectionError: "" });
  } catch (error) {
    state.connectionError = error.message;
  }
  stateEvents.dispatchEvent(new Event("change"));
}

// Requests are serialized, so that a stale response never overwrites a newer one.
let lastRefresh = Promise.resolve();
export const refreshState = () => (lastRefresh = lastRefresh.then(fetchState));

export async function pollState() {
  for (;;) {
    await refreshState();
    if (state.isLoading && !state.connectionError) continue;
    const isAwaitingFirstImage = state.isBusy && !state.images.length && !state.connectionError;
    await sleep(isAwaitingFirstImage ? STARTUP_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
  }
}
