// The gallery's filter, search text, sort order and scroll position. They survive a page reload.
const STORAGE_KEY = "viewOptions";
const nameCollator = new Intl.Collator(undefined, { numeric: true });

export const SORT_ORDERS = {
  "Least confident first": (a, b) => (a.confidence ?? 0) - (b.confidence ?? 0),
  "By name": (a, b) => nameCollator.compare(a.name, b.name),
  "Last added first": (a, b) => b.recordId - a.recordId,
  // Pixels and millimetres are not comparable, so the images without a scale come last.
  "Largest lesion first": (a, b) => (b.diameterMm ?? 0) - (a.diameterMm ?? 0) || (b.diameter ?? 0) - (a.diameter ?? 0),
};

export const viewOptions = {
  filter: "All",
  searchText: "",
  sortOrder: Object.keys(SORT_ORDERS)[0],
  scrollTop: 0,
  ...JSON.parse(sessionStorage.getItem(STORAGE_KEY)),
};
addEventListener("pagehide", () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(viewOptions)));

export const normalizeSearchText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
