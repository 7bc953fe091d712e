// Uploads the files that are dropped on the page or selected in the file picker, and waits while the server is down.
import { $, $$ } from "/static/dom.js";
import { postJson, sendRequest, sleep } from "./http.js";
import { refreshState, state, stateEvents } from "./state.js";
import { formatCount, formatNumber, showNotification } from "./ui.js";

const MAX_CONCURRENT_UPLOADS = 2;
const RETRY_DELAY_MS = 1000;
const MAX_ATTEMPTS_WHILE_CONNECTED = 3;
const STORAGE_KEY = "uploadErrors";
const UNSENT_MESSAGE = "The page was left before this file was sent. Add it again.";

const pendingItems = new Set(); // Each is {file, path}. The path starts with the dropped directory, if any.
const errorsByPath = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"));
export const uploads = {
  get pendingCount() {
    return pendingItems.size;
  },
};

function publishProgress() {
  state.uploadErrors = [...errorsByPath].map(([path, message]) => `${path}: ${message}`);
  stateEvents.dispatchEvent(new Event("change"));
}

// A page cannot read its files again after a reload, so it reports the unsent ones instead.
function storeErrors() {
  const unsentErrors = [...pendingItems].map(({ path }) => [path, UNSENT_MESSAGE]);
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...errorsByPath, ...unsentErrors]));
}

async function sendWithRetries(send) {
  for (let attemptCount = 0; ; await sleep(RETRY_DELAY_MS)) {
    try {
      return await send();
    } catch (error) {
      if (error.status === 503 || error.status === 401) continue; // Overloaded, or restarted with another token.
      if (error.status !== 0) throw error;
      // A file that the browser cannot read fails in the same way as a server that is down.
      await refreshState();
      if (!state.connectionError && ++attemptCount === MAX_ATTEMPTS_WHILE_CONNECTED) {
        throw new Error("The browser cannot send this file. It may have been moved, or be too large.");
      }
    }
  }
}

// Returns "added", "duplicate" or "failed".
async function uploadItem(item) {
  // The name includes the directories, which may be all that distinguishes two patients' files.
  const url = `/api/images?${new URLSearchParams({ name: item.path.replaceAll("/", "_") })}`;
  try {
    const response = await sendWithRetries(() => sendRequest(url, { method: "POST", body: item.file }));
    return (await response.json()).isDuplicate ? "duplicate" : "added";
  } catch (error) {
    errorsByPath.set(item.path, error.message);
    return "failed";
  } finally {
    pendingItems.delete(item);
  }
}

// Returns the items that are images. The others are masks, or a directory's other files.
async function selectImages(items) {
  const paths = items.map(({ path }) => path);
  try {
    const isSelected = await sendWithRetries(() => postJson("/api/select-uploads", { paths }));
    return items.filter((_, index) => isSelected[index]);
  } finally {
    for (const item of items) pendingItems.delete(item);
  }
}

function describeOutcomes({ added, duplicate, skipped, failed }) {
  const sentences = [`Added ${formatCount(added, "image")}.`];
  if (duplicate) sentences.push(`Already here: ${formatNumber(duplicate)}.`);
  if (skipped) sentences.push(`Masks and other files left out: ${formatNumber(skipped)}.`);
  if (failed) sentences.push(`Could not be used: ${formatNumber(failed)}. The gallery says why.`);
  return sentences.join(" ");
}

async function uploadItems(items) {
  for (const item of items) {
    pendingItems.add(item);
    errorsByPath.delete(item.path);
  }
  publishProgress();
  const images = await selectImages(items).catch((error) => {
    for (const { path } of items) errorsByPath.set(path, error.message);
    return [];
  });
  for (const item of images) pendingItems.add(item);
  const counts = { added: 0, duplicate: 0, skipped: items.length - images.length, failed: 0 };
  const queue = images.values();
  async function runWorker() {
    for (const item of queue) {
      const outcome = await uploadItem(item);
      counts[outcome] += 1;
      if (outcome === "failed") publishProgress();
    }
  }
  await Promise.all(Array.from({ length: MAX_CONCURRENT_UPLOADS }, runWorker));
  await refreshState();
  publishProgress();
  showNotification(describeOutcomes(counts));
}

async function listItems(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ file, path: entry.fullPath.slice(1) }];
  }
  const reader = entry.createReader();
  const items = [];
  for (;;) {
    const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!children.length) return items;
    for (const child of children) items.push(...(await listItems(child)));
  }
}

const createItem = (file) => ({ file, path: file.name });

for (const button of $$("[data-opens-file-picker]")) button.onclick = () => $("#file-picker").click();
$("#file-picker").onchange = ({ target }) => {
  uploadItems([...target.files].map(createItem));
  target.value = "";
};
$("#clear-upload-errors").onclick = () => {
  errorsByPath.clear();
  publishProgress();
};
addEventListener("beforeunload", (event) => pendingItems.size && event.preventDefault());
addEventListener("pagehide", storeErrors);
publishProgress();

// Otherwise dragging a thumbnail would upload it.
addEventListener("dragstart", (event) => event.preventDefault());
addEventListener("dragover", (event) => {
  event.preventDefault();
  $("#drop-overlay").hidden = !event.dataTransfer.types.includes("Files");
});
addEventListener("dragleave", () => ($("#drop-overlay").hidden = true));
addEventListener("drop", async (event) => {
  event.preventDefault();
  $("#drop-overlay").hidden = true;
  const itemLists = [...event.dataTransfer.items].map((item) => {
    const entry = item.webkitGetAsEntry();
    if (entry?.isDirectory) return listItems(entry);
    return item.kind === "file" ? createItem(item.getAsFile()) : [];
  });
  const items = (await Promise.all(itemLists)).flat();
  if (itemLists.length) uploadItems(items);
});
