// The download dialog: which images the files cover, and a warning while some have no outline yet.
import { $, $$ } from "/static/dom.js";
import { isReviewed, state } from "./state.js";
import { formatCount, formatNumber } from "./ui.js";
import { uploads } from "./uploads.js";

export function renderDownloads() {
  if (!$("#downloads").open) return;
  const isReviewedOnly = $("#reviewed-only").checked;
  for (const link of $$("#downloads a")) link.search = isReviewedOnly ? "reviewed_only=true" : "";
  const unreviewedCount = state.images.filter((image) => !isReviewed(image)).length;
  $("#unreviewed-note").textContent = unreviewedCount ? `, with ${formatNumber(unreviewedCount)} that nobody has reviewed` : "";
  const pendingCount = (state.pendingCount ?? 0) + uploads.pendingCount;
  $("#download-warning").hidden = !state.isBusy && !pendingCount;
  $("#download-warning").textContent =
    `Outlining is still running${pendingCount ? `, with ${formatCount(pendingCount, "image")} to go` : ""}. ` +
    "A download has only the outlines that exist now.";
}

$("#download-scope").onchange = renderDownloads;
$("#open-downloads").onclick = () => {
  $("#downloads").showModal();
  renderDownloads();
};
