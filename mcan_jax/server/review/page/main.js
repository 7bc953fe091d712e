// Routes on the URL fragment: #gallery, #image/ID, or by default the next image to review.
import { $, $$, createElement } from "/static/dom.js";
import { closeEditor, openEditor } from "./editor/editor.js";
import "./editor/shortcuts.js";
import { renderDownloads } from "./downloads.js";
import { renderFineTuning } from "./fine-tuning.js";
import { closeGallery, renderGallery } from "./gallery.js";
import { listUpcomingImages, reviewQueue } from "./navigation.js";
import { saveQueue } from "./save-queue.js";
import { isReviewed, pollState, state, stateEvents } from "./state.js";
import { formatCount, formatNumber } from "./ui.js";
import { uploads } from "./uploads.js";

function resolveView() {
  if (location.hash.startsWith("#image/")) return "editor";
  const expectsImages = (state.isBusy || state.isLoading || uploads.pendingCount > 0) && !state.connectionError;
  if (!state.images.length && !state.removedImages.length) return expectsImages ? "loading" : "welcome";
  if (location.hash === "#gallery") return "gallery";
  const [next] = listUpcomingImages();
  if (!next && expectsImages) return "loading";
  history.replaceState(null, "", next ? `#image/${next.id}` : "#gallery");
  return resolveView();
}

function renderProgress() {
  const total = state.images.length;
  const unreviewedCount = state.images.filter((image) => !isReviewed(image)).length;
  const parts = [];
  if (state.isLoading) parts.push(total ? `${formatNumber(total)} loaded so far` : "");
  else if (unreviewedCount) parts.push(`${formatNumber(unreviewedCount)} of ${formatNumber(total)} left to review`);
  else if (total) parts.push(`${formatNumber(total)} reviewed`);
  if (state.pendingCount) parts.push(`outlining ${formatNumber(state.pendingCount)} more…`);
  if (uploads.pendingCount) parts.push(`adding ${formatNumber(uploads.pendingCount)}…`);
  $("#progress-text").textContent = parts.filter(Boolean).join(", ");
  Object.assign($("#progress-bar"), { hidden: !total, value: (total - unreviewedCount) / (total || 1) });
  $("#open-gallery").hidden = !total && !state.removedImages.length;
  $("#open-fine-tuning").hidden = $("#open-downloads").hidden = !total;
}

function renderWarnings(view) {
  const { errors } = state;
  $("#warnings").hidden = view === "editor" || !(errors.length || state.hiddenCount);
  $("#file-errors").hidden = !errors.length;
  $("#file-errors summary").textContent = `${formatCount(errors.length, "file")} could not be used`;
  $("#clear-upload-errors").hidden = !state.uploadErrors.length;
  if ($("#file-errors ul").textContent !== errors.join("")) {
    $("#file-errors ul").replaceChildren(...errors.map((error) => createElement("li", {}, error)));
  }
  $("#hidden-records").hidden = !state.hiddenCount || state.isBusy;
  $("#hidden-records").textContent =
    `Your results also hold ${formatCount(state.hiddenCount, "outline")} of images that are gone, have been ` +
    "edited, or are in other directories. To see an image from another directory here, add that directory as another --input.";
}

function renderErrorBanner() {
  const uploadNote = state.connectionError && uploads.pendingCount ? ` ${formatCount(uploads.pendingCount, "file")} will be added then.` : "";
  $("#error-banner").textContent = (saveQueue.error || state.connectionError) + uploadNote;
  $("#error-banner").hidden = !$("#error-banner").textContent;
}

function renderPage() {
  const view = resolveView();
  if (view !== "gallery") closeGallery();
  renderWarnings(view); // They are above the gallery, whose scroll position depends on their height.
  for (const section of $$("main > section")) section.hidden = section.id !== view;
  if (view === "editor") openEditor(location.hash.slice("#image/".length));
  else closeEditor();
  if (view === "gallery") {
    reviewQueue.visitedIds.clear();
    renderGallery();
  }
  $("#output-directory").textContent = state.outputDirectory;
  renderProgress();
  renderDownloads();
  renderErrorBanner();
  renderFineTuning();
}

for (const id of ["fine-tuning", "shortcuts"]) $(`#open-${id}`).onclick = () => $(`#${id}`).showModal();
for (const button of $$("[data-closes-dialog]")) button.onclick = () => button.closest("dialog").close();
addEventListener("hashchange", renderPage);
stateEvents.addEventListener("change", renderPage);
saveQueue.addEventListener("change", renderErrorBanner);
renderPage();
pollState();
