// Helpers that put text on the page. User and place names go through them, so that a name is
// never read as HTML.

export const $ = (id) => document.getElementById(id);

export function say(id, text) {
  $(id).textContent = text;
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const count = (n) => Math.round(n).toLocaleString("en");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

// Return a function that spells a time as a user's own clock shows it, with `Intl`'s options.
export const localTime = ({ time_zone, utc_offset_min }) => (time, style) => {
  const shifted = new Date(time).getTime() + (time_zone ? 0 : utc_offset_min * 60_000);
  return new Date(shifted).toLocaleString("en-GB", { timeZone: time_zone ?? "UTC", ...style });
};

export const HOUR = { hour: "2-digit", minute: "2-digit" };

export const percent = (p) => (p > 0 && p < 0.005 ? "<1%" : p >= 0.995 && p < 1 ? ">99%" : `${Math.round(100 * p)}%`);

// Return a button that looks like a link.
export const link = (text, onclick) => Object.assign(element("button", "link", text), { type: "button", onclick });

// With this replacer, two replies have the same JSON unless they differ by more than seconds of the
// clock. Redrawing them anyway would close tooltips and lose clicks.
export function byTheMinute(key, value) {
  if (key === "time") return value.slice(0, 16);
  return key === "id" && this.area ? null : value;
}
