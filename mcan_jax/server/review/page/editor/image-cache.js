// Fetches and prefetches an image's details, preview and level contours, with an LRU cache of the promises.
import { getJson, sendRequest } from "../http.js";
import { state } from "../state.js";

const PREVIEW_SIZE = 1440;
const MAX_CACHE_ENTRIES = 18;
const cache = new Map();

function getCached(key, fetchValue) {
  const promise = cache.get(key) ?? fetchValue();
  promise.catch(() => cache.delete(key));
  cache.delete(key); // A Map iterates in insertion order, so reinserting marks the key as most recently used.
  cache.set(key, promise);
  if (cache.size > MAX_CACHE_ENTRIES) cache.delete(cache.keys().next().value);
  return promise;
}

export async function fetchBitmap(id, query = "") {
  return createImageBitmap(await (await sendRequest(`/api/images/${id}/jpeg${query}`)).blob());
}

export const loadPreview = (id) =>
  getCached(`preview ${id}`, () => fetchBitmap(id, `?max_size=${PREVIEW_SIZE}`));

export const loadDetails = (id) => getCached(`details ${id}`, () => getJson(`/api/images/${id}`));

export const invalidateDetails = (id) => cache.delete(`details ${id}`);

// Loads the model's contours at each slider step, for the whole image. Requests are serialized: while the
// model compiles, they would otherwise occupy all of the browser's connections.
let lastContourRequest = Promise.resolve();
export function loadLevelContours(id) {
  const fetchContours = () => getJson(`/api/images/${id}/level-contours`);
  const enqueueRequest = () => (lastContourRequest = lastContourRequest.then(fetchContours, fetchContours));
  return getCached(`contours ${id} ${state.modelChecksum}`, enqueueRequest);
}

export async function prefetchImage(id) {
  const [details] = await Promise.allSettled([loadDetails(id), loadPreview(id)]);
  if (details.value && details.value.status !== "corrected") loadLevelContours(id);
}
