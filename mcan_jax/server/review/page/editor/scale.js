// Describes an image's scale, and opens the dialogs that set and remove it.
import { $ } from "/static/dom.js";
import { saveQueue } from "../save-queue.js";
import { state } from "../state.js";
import { formatCount, formatNumber, showNotification } from "../ui.js";
import { editor } from "./state-machine.js";

// By the `scale_source` column.
const SOURCE_DESCRIPTIONS = {
  manual: "set for this image",
  argument: "given by the program that outlined this image",
  dicom: "from the DICOM file's own calibration",
  command: "from the command's --mm-per-pixel",
  shared: "shared by the images of this size",
};
const EXTERNAL_SOURCES = ["argument", "dicom", "command"]; // They take precedence over a shared scale.
const MILLIMETERS_PER_UNIT = { mm: 1, cm: 10 };
const LENGTH_PATTERN = /^\s*(\d{1,4}[.,]?|\d{0,4}[.,]\d+)\s*(mm|cm)?\s*$/i;
const [dialog, form] = [$("#scale-dialog"), $("#scale-dialog form")];
let hasPointerDown = false;
let acceptsClicks = false;

// Portrait and landscape images from one camera have the same key.
const getSizeKey = ({ width, height }) => `${Math.max(width, height)} × ${Math.min(width, height)}`;
const listImagesOfSameSize = (image) => state.images.filter((other) => getSizeKey(other) === getSizeKey(image));

// Returns millimetres, or NaN if `text` is not a length.
function parseLength(text) {
  const [, number, unit = "mm"] = text.match(LENGTH_PATTERN) ?? [];
  return Number(number?.replace(",", ".")) * MILLIMETERS_PER_UNIT[unit.toLowerCase()];
}

export function describeScale({ mmPerPixel, scaleSource }) {
  if (scaleSource === "unconfirmed")
    return "A scale from an older version is not used, since it may be another image's.";
  return `1 mm is ${formatNumber(1 / mmPerPixel, 1)} pixels, ${SOURCE_DESCRIPTIONS[scaleSource]}.`;
}

function describeSharedScope(image) {
  const others = listImagesOfSameSize(image).filter((other) => other.id !== image.id);
  let keptCount = others.filter((other) => ["manual", ...EXTERNAL_SOURCES].includes(other.scaleSource)).length;
  if (EXTERNAL_SOURCES.includes(image.scaleSource)) keptCount += 1;
  const kept = keptCount ? ` ${formatCount(keptCount, "image")} with a more specific scale will not.` : "";
  return `${formatCount(others.length + 1 - keptCount, "image")} will change.${kept}`;
}

function describeRemovalScope(image) {
  if (image.scaleSource !== "shared") return "this image";
  const sharingImages = listImagesOfSameSize(image).filter(
    (other) => other.scaleSource === "shared" || other.id === image.id,
  );
  return formatCount(sharingImages.length, "image");
}

function removeScale(maskDocument) {
  const source = maskDocument.image.scaleSource;
  maskDocument.editScale("remove-scale", { source }, [source]);
}

// Asks for the length of a segment of `pixels`, and for the scale's scope. Resolves when the dialog closes.
export function openScaleDialog(maskDocument, pixels) {
  const { image } = maskDocument;
  $("#current-scale").hidden = !image.scaleSource;
  if (image.scaleSource) {
    $("#current-scale-text").textContent = `In force: ${describeScale(image)}`;
    $("#remove-current-scale").textContent = `Remove it from ${describeRemovalScope(image)}`;
  }
  $("#remove-current-scale").onclick = () => {
    removeScale(maskDocument);
    dialog.close();
  };
  $("#shared-scope-label").textContent = `All images of ${getSizeKey(image)} pixels`;
  form.scope.value = image.scaleSource === "shared" ? "shared" : "image";
  form.oninput = () => {
    $("#default-unit").hidden = /[a-z]/i.test(form.millimeters.value);
    const isValid = parseLength(form.millimeters.value) > 0;
    form.millimeters.setCustomValidity(isValid ? "" : "Type a length above 0, such as 5, 2.5 mm or 1 cm.");
    $("#scale-effect").textContent =
      form.scope.value === "shared" ? describeSharedScope(image) : "1 image will change.";
  };
  form.onsubmit = () => {
    const [millimeters, scope] = [parseLength(form.millimeters.value), form.scope.value];
    const sources = scope === "shared" ? ["shared", "manual"] : ["manual"];
    maskDocument.editScale("set-scale", { pixels, millimeters, scope }, sources);
  };
  form.oninput();
  hasPointerDown = acceptsClicks = false;
  dialog.showModal();
  form.millimeters.select(); // The previous length is kept, since successive images often show the same ruler.
  return new Promise((resolve) => (dialog.onclose = resolve));
}

// The dialog opens under the pointer. It ignores the mouse events of that tap, and the rest of a double click.
function ignoreStrayClick(event) {
  acceptsClicks ||= hasPointerDown && event.detail === 1;
  if (acceptsClicks || !event.detail) return;
  event.preventDefault();
  event.stopPropagation();
}
dialog.onpointerdown = () => (hasPointerDown = true);
for (const type of ["mousedown", "click"]) dialog.addEventListener(type, ignoreStrayClick, { capture: true });

$("#remove-scale").onclick = () => {
  const { maskDocument } = editor;
  const { image } = maskDocument;
  $("#remove-scale-text").textContent =
    `${describeScale(image)} This removes it from ${describeRemovalScope(image)}.`;
  $("#remove-scale-dialog form").onsubmit = () => removeScale(maskDocument);
  $("#remove-scale-dialog").showModal();
};

saveQueue.addEventListener("saved", ({ detail: { edit, image } }) => {
  if (edit.body.scope === "shared" && EXTERNAL_SOURCES.includes(image.scaleSource)) {
    const source = SOURCE_DESCRIPTIONS[image.scaleSource];
    showNotification(
      `${image.name} keeps its own scale, ${source}. To replace it, choose “This image”, or remove it.`,
    );
  }
});
