// The editor's state machine. Every action dispatches an event first, and happens only if the state allows it.

// How long an outline must be on screen before a verdict. It is the usual double-click interval.
const MIN_DISPLAY_TIME_MS = 500;

// The next state, by state and event. null allows the event without a transition. "close" is always allowed.
//   show, reload  The document is replaced, or is discarded until it has loaded again.
//   settle        The user must see the outline for MIN_DISPLAY_TIME_MS, until "elapse".
//   draw          A tool starts a draft, which ends with "endDraft", "settle" or "request".
//   request       The outline is about to change with a response from the server.
//   click, edit   A click prompt; a synchronous change, such as undo.
//   judge         A verdict: Accept or No lesion.
const RELOADABLE = { show: "opening", reload: "loading" };
const EDITABLE = {
  ...RELOADABLE,
  settle: "settling",
  draw: "drawing",
  request: "waiting",
  click: null,
  edit: null,
};
const TRANSITIONS = {
  closed: { open: "loading" },
  loading: { show: "opening", fail: "failed" },
  failed: { show: "opening", fail: null },
  // The pointer cannot edit yet, since it may be in the middle of a double click on another view.
  opening: { ...RELOADABLE, elapse: "ready", request: "waiting", edit: null },
  settling: { ...EDITABLE, elapse: "ready" },
  ready: { ...EDITABLE, judge: null },
  drawing: { endDraft: "ready", settle: "settling", request: "waiting", draw: null },
  waiting: { settle: "settling", request: null, click: null },
};

// Emits "change" after each transition, and after any other change that needs rendering.
export const editor = Object.assign(new EventTarget(), {
  state: "closed",
  signal: null, // Aborted when the state is left, which invalidates its timer and its requests.
  maskDocument: null, // Null if the state is closed, loading or failed.
  draft: null, // The shape in progress. Null unless the state is drawing.
  tool: null,
});
let stateController = new AbortController();

export const emitChange = () => editor.dispatchEvent(new Event("change"));

export const isAllowed = (event) => event === "close" || event in TRANSITIONS[editor.state];

// Returns whether the state allows `event`. If so, `fields` are assigned to `editor`.
export function dispatch(event, fields = {}) {
  if (!isAllowed(event)) return false;
  Object.assign(editor, fields);
  const nextState = event === "close" ? "closed" : TRANSITIONS[editor.state][event];
  if (nextState) enterState(nextState);
  emitChange();
  return true;
}

function enterState(state) {
  stateController.abort();
  const { signal } = (stateController = new AbortController());
  Object.assign(editor, { state, signal });
  if (state !== "drawing") editor.draft = null;
  if (["closed", "loading"].includes(state)) editor.maskDocument = null;
  // A hidden tab has no animation frames, so the time starts when the outline is painted.
  const startTimer = () => setTimeout(() => signal.aborted || dispatch("elapse"), MIN_DISPLAY_TIME_MS);
  if (isAllowed("elapse")) requestAnimationFrame(startTimer);
}
