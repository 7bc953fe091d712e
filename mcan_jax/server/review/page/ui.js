// Number formatting and transient notifications.
import { $, createElement } from "/static/dom.js";

const NOTIFICATION_DURATION_MS = 7000;

export const formatNumber = (value, digits = 0) =>
  value.toLocaleString(undefined, { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export function showNotification(text) {
  const notification = createElement("p", {}, text);
  $("#notifications").replaceChildren(notification);
  setTimeout(() => notification.remove(), NOTIFICATION_DURATION_MS);
}
