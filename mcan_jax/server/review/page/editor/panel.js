// Renders the side panel and the controls, from the editor's state.
import { $, $$, createElement } from "/static/dom.js";
import { hasPendingEdits } from "../save-queue.js";
import { createStatusBadge, state } from "../state.js";
import { formatCount, formatNumber } from "../ui.js";
import { describeScale } from "./scale.js";
import { editor, isAllowed } from "./state-machine.js";

let renderedImage;

// Returns each measurement of `properties` as {value, unit}, keyed by its element's id.
function formatMeasurements({ area, diameter, area_mm2, diameter_mm, asymmetry, irregularity }) {
  const formatSize = (pixels, metricValue, unit) =>
    metricValue === null
      ? { value: formatNumber(pixels), unit: "pixels" }
      : { value: formatNumber(metricValue, 1), unit };
  return {
    diameter: formatSize(diameter, diameter_mm, "mm"),
    area: formatSize(area, area_mm2, "mm²"),
    asymmetry: { value: formatNumber(asymmetry, 2), unit: "" },
    irregularity: { value: formatNumber(irregularity, 2), unit: "" },
  };
}

function createLesionRow(lesion, index) {
  const cells = Object.values(formatMeasurements(lesion)).map(({ value }) => createElement("td", {}, value));
  const heading = createElement("th", { scope: "row" }, index + 1);
  return createElement("tr", { className: lesion.isInMask ? "" : "excluded" }, heading, ...cells);
}

function describeExcludedLesions(lesions) {
  const numbers = lesions.flatMap((lesion, index) => (lesion.isInMask ? [] : index + 1));
  if (!numbers.length) return "";
  const subject = numbers.length === 1 ? `Lesion ${numbers[0]} is` : `Lesions ${numbers.join(", ")} are`;
  return `${subject} not outlined: use Click or Box.`;
}

// One lesion's measurements are a list, and those of several are a table.
function renderMeasurements(image) {
  const lesions = image?.lesions ?? [];
  const hasSeveral = lesions.length > 1;
  const measurements = image?.properties.area ? formatMeasurements(image.properties) : {};
  if (image) measurements["lesion-count"] = { value: formatNumber(lesions.length), unit: "" };
  for (const cell of $$("#measurements dd")) {
    const { value = "–", unit = "" } = measurements[cell.id] ?? {};
    cell.textContent = `${value} ${unit}`.trim();
    cell.parentElement.hidden = hasSeveral && !["lesion-count", "area"].includes(cell.id);
  }
  $("#area-label").textContent = hasSeveral ? "Outlined area" : "Area";
  $("#lesion-table").hidden = !hasSeveral;
  $("#lesion-table tbody").replaceChildren(...(hasSeveral ? lesions.map(createLesionRow) : []));
  for (const name of ["diameter", "area"]) $(`#${name}-unit`).textContent = measurements[name]?.unit ?? "";
  $("#lesion-note").textContent = describeExcludedLesions(lesions);
  $("#scale-note").textContent = image?.scaleSource ? describeScale(image) : "For millimetres,";
  $("#set-scale").textContent = image?.scaleSource ? "Change the scale" : "set the scale";
  $("#remove-scale").hidden = !image?.scaleSource;
}

function renderImageInfo(image, fallbackName) {
  $("#name").textContent = image?.name ?? fallbackName ?? "";
  $("#status").replaceWith(
    Object.assign(image ? createStatusBadge(image) : $("#status").cloneNode(), { id: "status" }),
  );
  let saveStatus = "";
  if (image && hasPendingEdits(image.id)) saveStatus = "Saving…";
  else if (image && image.status !== "predicted") saveStatus = "Saved";
  // A screen reader announces every assignment to a live region.
  if ($("#save-status").textContent !== saveStatus) $("#save-status").textContent = saveStatus;
  $("#unusable-files").hidden = !state.errors.length;
  $("#unusable-files").textContent = `${formatCount(state.errors.length, "file")} could not be used`;
}

function renderControls() {
  const { maskDocument, tool } = editor;
  const [isDrawing, isWaiting] = [editor.state === "drawing", editor.state === "waiting"];
  $("#hint").textContent = tool.hint;
  $("#editor").classList.toggle("without-clicks", state.supportsPoints === false);
  $("#slider").disabled = !maskDocument || isDrawing;
  if (!isWaiting) $("#slider").value = -(maskDocument?.mask.levelOffset ?? 0);
  $("#slider-hint").textContent = maskDocument?.mask.adjuster.hint ?? "";
  $("#undo").disabled = !(isDrawing || isWaiting || maskDocument?.historyIndex);
  $("#redo").disabled = !(isAllowed("edit") && maskDocument.history[maskDocument.historyIndex + 1]);
  $("#accept").disabled = $("#no-lesion").disabled = !(isAllowed("judge") || isDrawing);
  $("#set-scale").disabled = !maskDocument;
  $("#remove-scale").disabled = !isAllowed("edit");
}

// `fallbackName` is shown while the image loads, or if it cannot be opened.
export function renderPanel(fallbackName) {
  const image = editor.maskDocument?.image ?? null;
  renderImageInfo(image, fallbackName);
  if (image !== renderedImage) renderMeasurements((renderedImage = image));
  renderControls();
}
