// Renders one model of the fine-tuning dialog as a radio button, with its verdict and scores.
import { createElement } from "/static/dom.js";
import { formatCount, formatNumber } from "./ui.js";

const BUNDLED_NAMES = { "bundled-large": "Default bundled model", bundled: "Small bundled model" };
const VERDICT_LABELS = {
  better: "Better",
  worse: "Worse",
  inconclusive: "No clear difference",
  too_few_images: "Too few images to judge",
  untested: "No verdict",
};
const STATUS_LABELS = { corrected: "Corrected", accepted: "Accepted" };

export const createParagraph = (text, className = "") => createElement("p", { className }, text);
const createBadge = (text, kind) => createElement("span", { className: `badge ${kind}` }, text);
const createRow = (tag, ...cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
const formatPercent = (fraction) => `${formatNumber(100 * fraction, 1)}%`;

export function formatModelName(source) {
  if (Object.hasOwn(BUNDLED_NAMES, source)) return BUNDLED_NAMES[source];
  if (source.startsWith("hf://")) return source;
  const filename = source.split(/[/\\]/).at(-1);
  return filename.replace(/^(\d{4}-\d\d-\d\d)-(\d\d)(\d\d)(\d\d)\.safetensors$/, "Fine-tuned $1 $2:$3:$4");
}

function describeVerdict({ verdict, initialSource, testImageCount, minTestImageCount, meanDifference }) {
  const baseline = initialSource ? `“${formatModelName(initialSource)}”` : "the model that it started from";
  const points = formatNumber(100 * Math.abs(meanDifference), 1);
  const comparison = testImageCount
    ? `On ${formatCount(testImageCount, "held-out image")}, it scores ${points} points ${meanDifference < 0 ? "lower" : "higher"} than ${baseline}.`
    : "No held-out image is left to test it on.";
  const conclusion = {
    better: "That is more than chance, so it is better.",
    worse: "That is more than chance, so it is worse. Do not use it.",
    inconclusive: "That could be chance. Review more images, and fine-tune again.",
    too_few_images: `A verdict needs at least ${minTestImageCount}, so review more images, and fine-tune again.`,
    untested: "An earlier release made it, and stored too little to tell whether that is chance.",
  }[verdict];
  return `${comparison} ${conclusion}`;
}

function createScoreTable(scores) {
  const rows = Object.entries(STATUS_LABELS).map(([status, label]) => {
    const [imageCount = 0, ...ious] = scores[status] ?? [];
    return createRow("td", label, formatNumber(imageCount), ...(imageCount ? ious.map(formatPercent) : ["–", "–"]));
  });
  return createElement("table", {}, createRow("th", "Outlines", "Images", "Before", "After"), ...rows);
}

function createResultDetails(result) {
  const notes = [
    "A score is the overlap with your outline (IoU). Accepted outlines favour the model that drew them.",
    result.excludedCount && `Not scored, since the old model had seen them: ${formatCount(result.excludedCount, "image")}.`,
    result.leakedCount && `The old model had learnt from ${result.leakedCount} of these, so both scores are too high.`,
  ];
  return [
    createParagraph(describeVerdict(result)),
    createScoreTable(result.scores),
    createParagraph(notes.filter(Boolean).join(" "), "muted"),
  ];
}

function describeOrigin({ id, source, overrides, result }) {
  if (Object.hasOwn(BUNDLED_NAMES, id)) return `It comes with the program, as ${id}.`;
  if (id === "command") {
    const flags = Object.entries(overrides).map(([field, value]) => ` --config.${field}=${value}`);
    return `From the command: --model=${source}${flags.join("")}`;
  }
  const origin = result ? `Made from ${formatCount(result.imageCount, "reviewed image")}.` : "Its scores were not kept.";
  return `${origin} It is saved with your results, as fine-tuned/${id}`;
}

export function createModelOption(model, { isActive }) {
  const { id, source, overrides, result } = model;
  const name = formatModelName(source) + (Object.keys(overrides).length ? ", adjusted" : "");
  const heading = createElement("span", { className: "model-heading" }, createElement("strong", {}, name));
  if (result) heading.append(createBadge(VERDICT_LABELS[result.verdict], result.verdict));
  if (isActive) heading.append(createBadge("In use", "active"));
  const details = [...(result ? createResultDetails(result) : []), createParagraph(describeOrigin(model), "muted")];
  return createElement(
    "div",
    { className: "model card" },
    createElement("label", {}, createElement("input", { type: "radio", name: "model", value: id }), heading),
    createElement("div", { className: "model-details" }, ...details),
  );
}
