// The gallery: its search field, filters and tiles, and the removal of images.
import { $, createElement } from "/static/dom.js";
import { postJson } from "./http.js";
import { listImagesByFilter } from "./navigation.js";
import { createStatusBadge, isReviewed, refreshState, sortImages, state } from "./state.js";
import { formatCount, formatNumber, showNotification } from "./ui.js";
import { uploads } from "./uploads.js";
import { SORT_ORDERS, viewOptions } from "./view-options.js";
import { VirtualGrid } from "./virtual-grid.js";

const NAME_TAIL_LENGTH = 7; // A long name is cut in the middle, since its end often has a number.
const scroller = $("main");
const grid = new VirtualGrid($("#tiles"), scroller, { createTile, getKey: getTileKey });
let shownImages = [];
let lastRenderKey = ""; // Empty while the gallery is closed.
let isScrollRestored = false;
let openedId = null;

function getTileKey({ id, name, checksum, status, isFlagged, isRemoved, confidence }) {
  return JSON.stringify([id, name, checksum, status, isFlagged, isRemoved, confidence]);
}

async function toggleRemoval(image) {
  try {
    await postJson(`/api/images/${image.id}/${image.isRemoved ? "restore" : "remove"}`);
    const keptWork = isReviewed(image) ? "your review" : "its outline";
    showNotification(
      image.isRemoved ? `Restored ${image.name}.` : `Removed ${image.name}. You can restore it, with ${keptWork}, under “Removed”.`,
    );
  } catch (error) {
    showNotification(`${image.name} was not ${image.isRemoved ? "restored" : "removed"}. ${error.message}`);
  }
  await refreshState();
}

function createTile(image) {
  const src = `/api/images/${image.id}/thumbnail?mask=${encodeURIComponent(image.checksum)}`;
  const characters = [...image.name];
  const nameParts = [characters.slice(0, -NAME_TAIL_LENGTH), characters.slice(-NAME_TAIL_LENGTH)];
  const confidence = image.confidence === null ? "" : `${formatNumber(100 * image.confidence)}%`;
  const badge = createStatusBadge({ ...image, isRemoved: false }); // The status that restoring it brings back.
  const link = createElement(
    "a",
    { title: image.name, ...(!image.isRemoved && { href: `#image/${image.id}`, onclick: () => (openedId = image.id) }) },
    createElement("img", { loading: "lazy", fetchPriority: "low", src, alt: "" }),
    createElement("strong", {}, ...nameParts.map((part) => createElement("span", {}, part.join("")))),
    createElement("p", {}, badge, createElement("span", { className: "muted", title: "The model's confidence" }, confidence)),
  );
  const label = image.isRemoved ? "Restore" : "Remove";
  const button = createElement("button", { ariaLabel: `${label} ${image.name}` }, label);
  // The next tile takes this one's position, so the second click of a double click would act on that.
  button.onclick = (event) => event.detail <= 1 && toggleRemoval(image);
  return createElement("div", { className: "tile", role: "listitem" }, link, button);
}

function setViewOptions(options) {
  Object.assign(viewOptions, options, { scrollTop: 0 });
  if (options.sortOrder) sortImages();
  scroller.scrollTop = 0;
  renderGallery();
}

const filterButtons = Object.keys(listImagesByFilter()).map((name) =>
  createElement("button", { name, onclick: () => setViewOptions({ filter: name }) }, name, createElement("span", {})),
);

function renderToolbar(imagesByFilter) {
  for (const button of filterButtons) {
    const isSelected = button.name === viewOptions.filter;
    button.ariaPressed = isSelected;
    button.hidden = button.name === "Removed" && !isSelected && !state.removedImages.length;
    button.lastChild.textContent = formatNumber(imagesByFilter[button.name].length);
  }
  const resultCount = formatCount(shownImages.length, "image") + (state.isLoading ? " so far…" : "");
  if ($("#result-count").textContent !== resultCount) $("#result-count").textContent = resultCount; // A live region.
  $("#review-next").hidden = !imagesByFilter["To review"].length;
}

function renderNotes() {
  const { filter, searchText } = viewOptions;
  const scope = filter === "All" ? "" : ` under “${filter}”`;
  $("#no-results").hidden = shownImages.length > 0 || state.isLoading;
  $("#no-results").textContent = searchText.trim() ? `No name${scope} contains “${searchText.trim()}”.` : `There is no image${scope}.`;
  $("#removed-note").hidden = filter !== "Removed";
  const expectsImages = state.isBusy || state.isLoading || uploads.pendingCount > 0;
  $("#completion-banner").hidden = expectsImages || !state.images.length || !state.images.every(isReviewed);
}

// After a reload, the position may be beyond the records that have been loaded, so this repeats until all are.
function restorePosition() {
  scroller.scrollTop = viewOptions.scrollTop;
  isScrollRestored = !state.isLoading || scroller.scrollTop >= Math.floor(viewOptions.scrollTop);
  grid.focusItem(shownImages.findIndex((image) => image.id === openedId), { preventScroll: true });
  openedId = null;
}

export function renderGallery() {
  const { filter, searchText, sortOrder } = viewOptions;
  const renderKey = JSON.stringify([state.cursor, state.isBusy, uploads.pendingCount, filter, searchText, sortOrder]);
  if (renderKey === lastRenderKey) return;
  lastRenderKey = renderKey;

  const imagesByFilter = listImagesByFilter();
  shownImages = imagesByFilter[filter];
  if (state.isLoading) isScrollRestored = false; // Also after a restart of the server, which shrinks the grid.
  $("#gallery").ariaBusy = state.isLoading;
  renderToolbar(imagesByFilter);
  renderNotes();
  grid.setItems(shownImages);
  if (!isScrollRestored) restorePosition();
}

export function closeGallery() {
  if (!lastRenderKey) return;
  if (isScrollRestored) viewOptions.scrollTop = scroller.scrollTop;
  [lastRenderKey, isScrollRestored, scroller.scrollTop] = ["", false, 0];
}

$("#filters").append(...filterButtons);
$("#sort-order").append(...Object.keys(SORT_ORDERS).map((name) => new Option(name)));
Object.assign($("#sort-order"), { value: viewOptions.sortOrder, onchange: ({ target }) => setViewOptions({ sortOrder: target.value }) });
Object.assign($("#search"), { value: viewOptions.searchText, oninput: ({ target }) => setViewOptions({ searchText: target.value }) });
$("#review-next").onclick = () => {
  if (viewOptions.filter !== "All") setViewOptions({ filter: "To review" });
  location.hash = "";
};
scroller.addEventListener("scroll", () => isScrollRestored && (viewOptions.scrollTop = scroller.scrollTop));
// Auto-repeat would act on each tile that the focus moves to.
$("#tiles").addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());

// The browser's own search sees only the tiles near the viewport.
addEventListener("keydown", (event) => {
  const isSearchKey = event.ctrlKey || event.metaKey ? event.key === "f" : event.key === "/" && event.target !== $("#search");
  if (!isSearchKey || !lastRenderKey || $("dialog[open]")) return;
  event.preventDefault();
  $("#search").focus();
  $("#search").select();
});
