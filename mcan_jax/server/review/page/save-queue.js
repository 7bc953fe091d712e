// Sends edits to the server in order, and retries each until it is saved. The queue survives a page reload.
import { NETWORK_ERROR_MESSAGE, postJson, sleep } from "./http.js";

const RETRY_DELAY_MS = 1000;
const OVERDUE_DELAY_MS = 8000;
const RETRYABLE_STATUSES = [0, 401, 408, 503, 507];
const STORAGE_KEY = "pendingEdits";

// Each edit is {id, name, action, body}. The first one is in flight.
const queue = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
sessionStorage.removeItem(STORAGE_KEY);

// Emits "saved" with {edit, image}, "rejected" with {edit, error}, and "change" whenever the queue or `error`
// changes.
export const saveQueue = Object.assign(new EventTarget(), { error: "" });
const emit = (type, detail) => saveQueue.dispatchEvent(new CustomEvent(type, { detail }));

export const hasPendingEdits = (id) => queue.some((edit) => edit.id === id);

export const isMaskEdit = (edit) => edit.action === "correct" || edit.action === "accept";

export function enqueueEdit(image, action, body = {}) {
  const last = queue.at(-1);
  // A correction contains all of an image's shapes, so it supersedes one that has not been sent yet.
  if (queue.length > 1 && action === "correct" && last.action === action && last.id === image.id) queue.pop();
  queue.push({ id: image.id, name: image.name, action, body: { ...body, expected_checksum: image.checksum } });
  if (queue.length === 1) flushQueue();
  emit("change");
}

function reportUnsavedEdit(cause) {
  saveQueue.error = `Your last change is not saved yet. ${cause}`;
  emit("change");
}

// An overdue request is reported long before it times out, since a slow or suspended server may still answer
// it.
async function sendEdit({ id, action, body }) {
  const timer = setTimeout(reportUnsavedEdit, OVERDUE_DELAY_MS, NETWORK_ERROR_MESSAGE);
  try {
    return await postJson(`/api/images/${id}/${action}`, body);
  } finally {
    clearTimeout(timer);
  }
}

// Removes the first edit, and the later ones that depend on it. Returns the one that contains all their work.
function removeRejectedEdits() {
  const [first] = queue;
  const removed = queue.filter(
    (edit) => edit === first || (edit.id === first.id && isMaskEdit(first) && isMaskEdit(edit)),
  );
  queue.splice(0, queue.length, ...queue.filter((edit) => !removed.includes(edit)));
  return removed.findLast((edit) => edit.action === "correct") ?? first;
}

async function flushQueue() {
  for (let hasMore = queue.length > 0; hasMore;) {
    const edit = queue[0];
    let event;
    try {
      const image = await sendEdit(edit);
      queue.shift();
      if (edit.action === "correct") {
        for (const pending of queue)
          if (pending.id === edit.id) pending.body.expected_checksum = image.checksum;
      }
      event = ["saved", { edit, image }];
    } catch (error) {
      if (RETRYABLE_STATUSES.includes(error.status ?? 0)) {
        reportUnsavedEdit(error.message);
        await sleep(RETRY_DELAY_MS);
        continue;
      }
      event = ["rejected", { edit: removeRejectedEdits(), error }];
    }
    saveQueue.error = "";
    hasMore = queue.length > 0; // Read before emitting: a listener's enqueueEdit may start another flush.
    emit(...event);
    emit("change");
  }
}

addEventListener("pagehide", () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(queue)));
addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
flushQueue();
