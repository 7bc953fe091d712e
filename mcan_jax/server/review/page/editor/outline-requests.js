// Runs the edits that need a response from the server, in order. The editor's state is "waiting" until they
// end.
import { showNotification } from "../ui.js";
import { dispatch, editor } from "./state-machine.js";

let requests = [];

// `request.load(maskDocument)` resolves to a function that applies the result. It is not called if the editor
// has left the waiting state meanwhile. `request.draw(context)`, if defined, shows what is pending.
export async function enqueueRequest(request) {
  if (editor.state === "waiting") {
    requests.push(request);
    dispatch("request");
    return;
  }
  const queue = (requests = [request]);
  if (!dispatch("request")) return;
  const { maskDocument, signal } = editor;
  try {
    for (; queue.length; queue.shift()) {
      const applyResult = await queue[0].load(maskDocument);
      if (signal.aborted) return;
      applyResult();
    }
  } catch (error) {
    if (signal.aborted) return;
    showNotification(`The outline was not changed. ${error.message}`);
  }
  dispatch("settle");
}

export function drawPendingRequests(context) {
  if (editor.state === "waiting") for (const request of requests) request.draw?.(context);
}
