// A grid of any length that has elements only for the rows near the viewport, and around the focused tile.
const OVERSCAN_ROW_COUNT = 2;
const THUMBNAIL_ASPECT_RATIO = 4 / 3;
const FOCUSABLE_SELECTOR = "a[href], button";

export class VirtualGrid {
  #container;
  #scroller;
  #createTile;
  #getKey;
  #items = [];
  #tilesByKey = new Map();
  #indicesByTile = new WeakMap();
  #columnCount = 1;

  // `createTile(item)` returns an element, which is reused for as long as `getKey(item)` stays the same.
  constructor(container, scroller, { createTile, getKey }) {
    [this.#container, this.#scroller, this.#createTile, this.#getKey] = [container, scroller, createTile, getKey];
    scroller.addEventListener("scroll", () => this.#render());
    addEventListener("resize", () => this.#render());
    container.addEventListener("focusin", () => this.#render()); // Tab needs the next tile before any scroll event.
    container.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  get #focusedIndex() {
    return this.#indicesByTile.get(document.activeElement.closest(".tile"));
  }

  // The focus stays on its item or, if that is gone, moves to the item that takes its index.
  setItems(items) {
    const indexBefore = this.#focusedIndex;
    const focusedId = this.#items[indexBefore]?.id;
    this.#items = items;
    if (focusedId === undefined) return this.#render();
    const index = items.findIndex((item) => item.id === focusedId);
    this.focusItem(index < 0 ? Math.min(indexBefore, items.length - 1) : index, { preventScroll: true });
  }

  focusItem(index, options) {
    this.#render(index);
    const tile = index in this.#items && this.#tilesByKey.get(this.#getKey(this.#items[index]));
    if (tile && !tile.contains(document.activeElement)) tile.querySelector(FOCUSABLE_SELECTOR).focus(options);
  }

  #handleKey(event) {
    const [index, lastIndex] = [this.#focusedIndex, this.#items.length - 1];
    const target = {
      ArrowLeft: index - 1,
      ArrowRight: index + 1,
      ArrowUp: index - this.#columnCount,
      ArrowDown: index + this.#columnCount,
      Home: 0,
      End: lastIndex,
    }[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (target >= 0) this.focusItem(Math.min(target, lastIndex));
  }

  // Sizes the container, and returns the distances between columns and between rows.
  #layOut() {
    const { style, clientWidth } = this.#container;
    const computedStyle = getComputedStyle(this.#container);
    const [minWidth, gap, captionHeight] = ["--min-tile-width", "--gap", "--caption-height"].map((name) =>
      Number.parseFloat(computedStyle.getPropertyValue(name)),
    );
    this.#columnCount = Math.max(1, Math.floor((clientWidth + gap) / (minWidth + gap)));
    const width = Math.floor((clientWidth + gap) / this.#columnCount) - gap;
    const height = Math.round(width / THUMBNAIL_ASPECT_RATIO) + captionHeight;
    style.setProperty("--tile-width", `${width}px`);
    style.setProperty("--tile-height", `${height}px`);
    style.height = `${Math.ceil(this.#items.length / this.#columnCount) * (height + gap)}px`;
    return [width + gap, height + gap];
  }

  #listRenderedIndices(rowStride, focusedIndex) {
    const top = this.#scroller.getBoundingClientRect().top - this.#container.getBoundingClientRect().top;
    const start = (Math.floor(top / rowStride) - OVERSCAN_ROW_COUNT) * this.#columnCount;
    const rowCount = Math.ceil(this.#scroller.clientHeight / rowStride) + 2 * OVERSCAN_ROW_COUNT + 1;
    const indices = new Set(Array.from({ length: rowCount * this.#columnCount }, (_, offset) => start + offset));
    for (const offset of [-1, 0, 1]) indices.add(focusedIndex + offset);
    return [...indices].filter((index) => index in this.#items).sort((a, b) => a - b);
  }

  #render(focusedIndex = this.#focusedIndex) {
    if (!this.#container.clientWidth) return; // It is hidden.
    const [columnStride, rowStride] = this.#layOut();
    const previousTiles = this.#tilesByKey;
    this.#tilesByKey = new Map();
    for (const index of this.#listRenderedIndices(rowStride, focusedIndex)) {
      const key = this.#getKey(this.#items[index]);
      const tile = previousTiles.get(key) ?? this.#createTile(this.#items[index]);
      previousTiles.delete(key);
      this.#tilesByKey.set(key, tile);
      this.#indicesByTile.set(tile, index);
      Object.assign(tile, { ariaPosInSet: index + 1, ariaSetSize: this.#items.length });
      tile.style.left = `${(index % this.#columnCount) * columnStride}px`;
      tile.style.top = `${Math.floor(index / this.#columnCount) * rowStride}px`;
    }
    for (const tile of previousTiles.values()) {
      tile.querySelector("img").removeAttribute("src"); // Cancels its request, which would delay the visible ones.
      tile.remove();
    }
    this.#arrangeTiles([...this.#tilesByKey.values()]);
  }

  // The document order is the Tab order. Moving an element would blur it, so the others move around the focused one.
  #arrangeTiles(tiles) {
    let next = null;
    for (const tile of tiles.toReversed()) {
      const isInPosition = tile.isConnected && tile.nextSibling === next;
      if (!isInPosition && !tile.contains(document.activeElement)) this.#container.insertBefore(tile, next);
      next = tile;
    }
  }
}
