// Which images the gallery shows, and the order in which the editor opens them.
import { isReviewed, state } from "./state.js";
import { normalizeSearchText, viewOptions } from "./view-options.js";

// An image's name has no suffix, but a name that is pasted from a file manager does.
const IMAGE_SUFFIX_PATTERN = /\.(jpe?g|png|hei[cf]|dcm|tiff?|bmp|webp|avif)$/;
const FILTERS = {
  All: () => true,
  "To review": (image) => !isReviewed(image),
  Accepted: (image) => image.status === "accepted",
  Corrected: (image) => image.status === "corrected",
  "No lesion": (image) => image.status === "no_lesion",
};

export const reviewQueue = { visitedIds: new Set() }; // Accepted or skipped since the gallery was last shown.

// Returns the images whose names contain every word of the search text.
function searchImages(images) {
  const words = normalizeSearchText(viewOptions.searchText).trim().replace(IMAGE_SUFFIX_PATTERN, "").split(/\s+/);
  return images.filter(({ searchText }) => words.every((word) => searchText.includes(word)));
}

// Returns the search results by filter name.
export function listImagesByFilter() {
  const results = searchImages(state.images);
  const entries = Object.entries(FILTERS).map(([name, matchesFilter]) => [name, results.filter(matchesFilter)]);
  return { ...Object.fromEntries(entries), Removed: searchImages(state.removedImages) };
}

// Returns the gallery's unvisited images. The filters "All" and "Removed" select the unreviewed ones.
export function listUpcomingImages(currentId) {
  const matchesFilter = FILTERS[["All", "Removed"].includes(viewOptions.filter) ? "To review" : viewOptions.filter];
  return searchImages(state.images).filter(
    (image) => matchesFilter(image) && image.id !== currentId && !reviewQueue.visitedIds.has(image.id),
  );
}
