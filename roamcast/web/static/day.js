// Draws the picked user's day as a strip: their latest stays, and then their outlook.

import { $, element, HOUR, localTime, percent } from "./text.js";

const HOUR_MS = 3_600_000;
const SLOT_MS = HOUR_MS / 2;
const BEHIND_MS = 6 * HOUR_MS;
const COLOURS = 4; // This many places get a colour of their own.

// `label` gives the name of a place.
export function showDay(user, label) {
  const { stays, outlook, utc_offset_min } = user;
  $("day").hidden = !outlook;
  if (!outlook) return;
  const now = Date.parse(outlook.time);
  const [start, end] = [now - BEHIND_MS, Date.parse(outlook.slots.at(-1).time)];
  const hour = (ms) => localTime(user)(ms, HOUR);
  const across = (ms) => (100 * (Math.min(Math.max(ms, start), end) - start)) / (end - start);
  const placed = (part, from, to, title = "") => {
    Object.assign(part.style, { left: `${across(from)}%`, width: `${across(to) - across(from)}%` });
    return Object.assign(part, { title });
  };

  // A visit with no known end is drawn as a short mark, unless it is still going on.
  const past = stays.map(({ place, since, until }, i) => {
    const isOn = i === stays.length - 1 && outlook.state === "staying";
    const to = isOn ? now : until ? Math.min(Date.parse(until), now) : Date.parse(since) + SLOT_MS / 3;
    return { place, from: Date.parse(since), to };
  });
  const slots = new Map(); // How many half hours each place fills.
  const fill = (place, n) => slots.set(place, (slots.get(place) ?? 0) + n);
  for (const { place, from, to } of past) fill(place, Math.max(to - Math.max(from, start), 0) / SLOT_MS);
  for (const { place, p } of outlook.slots.flatMap((slot) => slot.places)) fill(place, p);
  const coloured = [...slots.keys()].toSorted((a, b) => slots.get(b) - slots.get(a)).slice(0, COLOURS);
  const style = (place) => (coloured.includes(place) ? `place-${coloured.indexOf(place)}` : "other");

  const behind = past.map(({ place, from, to }) => placed(element("div", "", band(style(place), 1)), from, to, `${hour(from)}: ${label(place)}`));
  const ahead = outlook.slots.map(({ time, places, p_moving }) => {
    const chance = (place) => places.find((each) => each.place === place)?.p ?? 0;
    const other = 1 - p_moving - coloured.reduce((sum, place) => sum + chance(place), 0);
    const bands = [...coloured.map((place) => band(style(place), chance(place))), band("other", other), band("moving", p_moving)];
    const chances = [...places.slice(0, 3).map(({ place, p }) => `${label(place)} ${percent(p)}`), `moving ${percent(p_moving)}`];
    const to = Date.parse(time);
    return placed(element("div", "slot", ...bands), Math.max(to - SLOT_MS, now), to, `${hour(to)}: ${chances.join(", ")}`);
  });
  const hours = [];
  for (let ms = start - ((start + utc_offset_min * 60_000) % HOUR_MS) + HOUR_MS; ms < end; ms += HOUR_MS) {
    if (hour(ms).slice(0, 2) % 6 === 0) hours.push(placed(element("small", "", hour(ms)), ms, ms));
  }
  $("strip").replaceChildren(...behind, ...ahead, ...hours, placed(element("b", ""), now, now, "now"));
  const keys = [...coloured.map((place) => [style(place), label(place)]), ["other", "elsewhere"], ["moving", "moving"]];
  $("strip-key").replaceChildren(...keys.map(([name, text]) => element("span", "", element("i", `dot ${name}`), text)));
}

function band(style, share) {
  const made = element("i", style);
  made.style.height = `${100 * Math.max(share, 0)}%`;
  return made;
}
