// The dialog that fine-tunes on the reviewed masks, and activates one of the models.
import { $, $$, createElement } from "/static/dom.js";
import { getJson, postJson } from "./http.js";
import { createModelOption, createParagraph } from "./model-option.js";
import { isReviewed, refreshState, state } from "./state.js";
import { formatCount, formatNumber, showNotification } from "./ui.js";

const STAGE_LABELS = { preparing: "Getting the images ready…", training: "Learning…", scoring: "Comparing the models…" };
const dialog = $("#fine-tuning");
const renderKeys = new Map();
let catalog = null; // The last response of /api/models.
let catalogKey = ""; // The state at that request.
let selectedId = null; // If it is null, the active model is selected.
let scrolledId = null; // The last selection that was scrolled into view.
let wasRunning = false;
let isRequestPending = false;
let requestError = "";

// Replaces the children only if `inputs` changed, since that drops the focus and the text selection.
function renderChildren(selector, inputs, createChildren) {
  const key = JSON.stringify(inputs);
  if (renderKeys.get(selector) === key) return;
  renderKeys.set(selector, key);
  $(selector).replaceChildren(...createChildren());
}

function createIntroduction({ stage, model, error, minImageCount }, reviewedCount) {
  const requirement = reviewedCount < minImageCount ? ` It needs at least ${minImageCount}.` : "";
  const elements = [
    createParagraph(
      "The model in use can learn from the outlines that you have reviewed. A fifth of them are held out to test " +
        "it. This takes some minutes, and adds a model to the list.",
    ),
    createParagraph(`You have reviewed ${formatCount(reviewedCount, "image")}.${requirement}`, "muted"),
  ];
  if (stage === "failed") elements.push(createParagraph(`Fine-tuning has failed. ${error}`, "error"));
  if (stage === "done" && !model) {
    const text = "The last fine-tuning gave no better outlines, so it added no model. Try again when you have corrected more images.";
    elements.push(createParagraph(text, "card warning"));
  }
  return elements;
}

function createProgress({ stage, epoch, epochs }) {
  const isTraining = stage === "training";
  const value = isTraining ? (epoch + 1) / (epochs + 2) : { preparing: 0.02, scoring: 0.97 }[stage];
  return [
    createParagraph(isTraining ? `Learning: ${epoch} of ${epochs} rounds are done…` : STAGE_LABELS[stage]),
    createElement("progress", { value, ariaLabel: "Fine-tuning" }),
    createParagraph("You can close this and go on reviewing.", "muted"),
  ];
}

function renderJob(job) {
  const isRunning = job.stage in STAGE_LABELS;
  const reviewedCount = state.images.filter(isReviewed).length;
  renderChildren("#job-status", [job, reviewedCount], () => (isRunning ? createProgress(job) : createIntroduction(job, reviewedCount)));
  Object.assign($("#stop-fine-tuning"), { hidden: !isRunning, disabled: isRequestPending });
  Object.assign($("#start-fine-tuning"), {
    hidden: isRunning,
    disabled: isRequestPending || reviewedCount < job.minImageCount,
    className: job.stage === "done" ? "" : "primary",
    textContent: job.stage === "done" ? "Fine-tune again" : "Fine-tune",
  });
}

function describeRedo(isActiveSelected) {
  if (catalog.isRedoing) {
    return `Redoing the unreviewed outlines…${state.pendingCount ? ` ${formatNumber(state.pendingCount)} to go.` : ""}`;
  }
  if (!isActiveSelected) return "Using it redoes the unreviewed outlines. Those that you reviewed never change.";
  if (catalog.outdatedCount) return `Another model drew ${formatCount(catalog.outdatedCount, "unreviewed outline")}.`;
  return "Every unreviewed outline is from the model in use.";
}

function renderModels() {
  const { models, activeId } = catalog;
  const selected = models.find(({ id }) => id === (selectedId ?? activeId));
  const createOptions = () => models.map((model) => createModelOption(model, { isActive: model.id === activeId }));
  renderChildren("#model-list", [models, activeId], createOptions);
  for (const radio of $$("#model-list input")) radio.checked = radio.value === selected?.id;
  if (dialog.open && selected && selectedId && selectedId !== scrolledId) {
    scrolledId = selectedId;
    $(".model:has(:checked)").scrollIntoView({ block: "nearest" });
  }

  const isActiveSelected = !selected || selected.id === activeId;
  const redoStatus = describeRedo(isActiveSelected);
  renderChildren("#redo-status", redoStatus, () => [redoStatus]);
  $("#redo-status").hidden = false;
  Object.assign($("#activate-model"), {
    hidden: !selected || (isActiveSelected && !catalog.outdatedCount),
    disabled: isRequestPending,
    className: !isActiveSelected && selected.result?.verdict === "better" ? "primary" : "",
    textContent: isActiveSelected ? "Redo unreviewed outlines" : "Use this model",
  });
}

function renderDialog() {
  if (state.fineTuning) renderJob(state.fineTuning);
  if (catalog) renderModels();
  const error = state.connectionError || requestError;
  renderChildren("#fine-tuning-error", error, () => [error]);
  $("#fine-tuning-error").hidden = !error;
}

async function fetchCatalog() {
  try {
    catalog = await getJson("/api/models");
  } catch (error) {
    catalogKey = ""; // The next poll tries again.
    if (error.status) requestError = error.message;
  }
  renderDialog();
}

// Requests are serialized, so that a stale response never overwrites a newer one.
let lastRefresh = Promise.resolve();
const refreshCatalog = () => (lastRefresh = lastRefresh.then(fetchCatalog));

function refreshStaleCatalog() {
  const { fineTuning, modelChecksum, isBusy, connectionError } = state;
  const key = JSON.stringify([fineTuning.stage, fineTuning.model, modelChecksum, isBusy, connectionError]);
  if (key === catalogKey && !catalog?.isRedoing) return;
  catalogKey = key;
  if (!connectionError) refreshCatalog();
}

export function renderFineTuning() {
  const job = state.fineTuning;
  if (!job) return;
  const isRunning = job.stage in STAGE_LABELS;
  if (wasRunning && !isRunning && job.stage !== "none") {
    selectedId = job.model ?? selectedId;
    if (!dialog.open) showNotification("Fine-tuning has ended. “Improve model” shows how it went.");
  }
  wasRunning = isRunning;
  $("#open-fine-tuning").textContent = isRunning ? "Improving…" : "Improve model";
  if (!dialog.open) return;
  refreshStaleCatalog();
  renderDialog();
}

function bindAction(selector, sendAction) {
  $(selector).onclick = async (event) => {
    if (event.detail > 1) return; // A double click on Fine-tune would also hit Stop, which takes its position.
    [isRequestPending, requestError] = [true, ""];
    renderDialog();
    await sendAction().catch((error) => (requestError = error.status ? error.message : ""));
    await refreshState();
    await refreshCatalog();
    isRequestPending = false;
    renderDialog();
  };
}

bindAction("#start-fine-tuning", () => postJson("/api/fine-tuning/start"));
bindAction("#stop-fine-tuning", () => postJson("/api/fine-tuning/stop"));
bindAction("#activate-model", () => postJson("/api/models/activate", { id: selectedId ?? catalog.activeId }));
$("#model-list").onchange = ({ target }) => {
  selectedId = target.value;
  renderDialog();
};
dialog.ontoggle = () => {
  if (dialog.open) return renderFineTuning();
  // The counts change while the dialog is closed.
  catalog = selectedId = scrolledId = null;
  catalogKey = requestError = "";
  $("#redo-status").hidden = $("#activate-model").hidden = true;
};
