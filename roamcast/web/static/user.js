// Shows the picked user's places and forecast, on the map and in the side panel.

import { colour } from "./crowd.js";
import { showDay } from "./day.js";
import { offerPlaces, startNaming } from "./naming.js";
import { $, count, element, HOUR, link, localTime, percent, plural, say } from "./text.js";

const M_PER_DEGREE = 111_195;
const LISTED = 5; // How many of the forecast's places the side panel lists.
const CELL = /^cell-\d+-\d+$/;
const COMPASS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"];

// Show a user, and return bounds around where they are, their likeliest next places and their zone.
// `latest` is their latest position, if that is known. `pickPlace` is called with a clicked place.
export function showUser(user, latest, layer, pickPlace) {
  say("profile", user.profile);
  // On the way, the newer forecast replaces the one from the departure.
  const next = user.enroute ?? user.forecast;
  const from = user.enroute ? (latest ?? user.enroute) : user.forecast.at;
  $("forecast").dataset.id = next.id;
  const labels = new Map(user.places.map(({ place, label }) => [place, label ?? placeName(place)]));
  const label = (place) => labels.get(place) ?? (CELL.test(place) ? "A new place" : place);
  offerPlaces(user.places, label);
  describe(user, next, from, label, pickPlace);
  showDay(user, label);
  return draw(user, next, from, label, layer);
}

function describe(user, next, from, label, pickPlace) {
  const { forecast, enroute, visits, explorations, outcomes, outlook } = user;
  const { at, trigger } = forecast;
  // Once the earliest time of leaving has passed, the outlook gives new ones.
  const isOutstayed = forecast.leave && outlook?.leave?.p90 && Date.parse(forecast.leave.p10) < Date.parse(outlook.time);
  const { leave } = isOutstayed ? outlook : forecast;
  const { zone, p_explore } = next;
  const local = localTime(user);
  const hour = (time) => local(time, HOUR);
  const clock = (time) => {
    const days = (new Date(time) - new Date(forecast.time)) / 864e5;
    return local(time, { ...HOUR, ...(Math.abs(days) < 6 ? { weekday: "short" } : { day: "numeric", month: "short" }) });
  };

  const date = local(next.time, { dateStyle: "medium" });
  const where = trigger === "departed" ? `${enroute ? "on the way from" : "has left"} ${label(at.place)}` : `${at.presumed ? "probably " : ""}at ${label(at.place)} since ${clock(at.since)}`;
  const here = `${date}, in their local time: ${where}`;
  say("now", `${here}.`);
  say("habit", `${count(explorations)} of ${plural(visits, "visit")} went to a new place.`);
  const explores = enroute ? p_explore > enroute.places[0].p : forecast.decision === "explore";
  say("decision", explores ? "expected to explore" : "expected to return");
  $("decision").className = `tag ${explores ? "explore" : "return"}`;
  say("chance", p_explore === null ? (forecast.decision === "explore" ? "likely" : "unlikely") : percent(p_explore));
  if (enroute) {
    const [{ place, eta }] = enroute.places;
    say("leave", hour(eta.p50));
    say("leave-range", `at ${label(place)}, if they go there; likely from ${hour(eta.p10)} to ${hour(eta.p90)}`);
  } else {
    say("leave", leave ? clock(leave.p50) : "–");
    const range = leave && `expected to leave; likely from ${clock(leave.p10)} to ${clock(leave.p90)}`;
    say("leave-range", !leave ? "no time is estimated" : trigger === "departed" ? "when they left" : range);
  }

  $("places").replaceChildren(
    ...next.places.slice(0, LISTED).filter((place, rank) => !(enroute && rank) || place.p > 0).map((place) => {
      const bar = element("i", "");
      bar.style.width = `${100 * place.p}%`;
      const journey = `${way(from, place)}${place.eta ? ` · ${hour(place.eta.p50)}` : ""}`;
      const naming = Object.assign(link("✎", () => startNaming(place.place)), { ariaLabel: "Name this place", hidden: place.new });
      const parts = [element("span", "", link(label(place.place), () => pickPlace(place.place)), naming), element("span", "quiet", journey)];
      const item = element("li", place.new ? "explore" : "return", ...parts, element("b", "", percent(place.p)), bar);
      return Object.assign(item, { title: place.place });
    }),
  );
  const odds = zone?.p ? `, with a chance of ${percent(zone.p)}` : "";
  say("zone", zone ? `If they explore, it is likeliest in the dashed square${odds}.` : "");

  const row = (title, isHit) => {
    const marks = outcomes.map((outcome) => {
      const mark = element("i", isHit(outcome) ? "hit" : "miss", isHit(outcome) ? "✓" : "✕");
      return Object.assign(mark, { title: `The move of ${clock(outcome[0])}` });
    });
    return element("div", "", element("span", "quiet", title), ...marks);
  };
  const rows = [row("next place", ([, place]) => place), row("explore or return", ([, , decision]) => decision)];
  $("verdicts").replaceChildren(...(outcomes.length ? rows : [element("p", "quiet", "No forecast has been scored yet.")]));
}

function draw({ places }, { zone, places: next }, at, label, layer) {
  const spot = (lat, lon) => L.latLng(lat, at.lon + east(at.lon, lon));
  const bounds = L.latLngBounds([spot(at.lat, at.lon)]);
  const add = (shape) => L.setOptions(shape, { interactive: false }) && shape.addTo(layer);
  if (zone) {
    const corners = square(zone).map((corner) => spot(...corner));
    add(L.rectangle(corners, { color: colour("explore"), weight: 1.5, dashArray: "6 5", fillOpacity: 0.08 }));
    bounds.extend(corners);
  }
  for (const { lat, lon } of places) {
    add(L.circleMarker(spot(lat, lon), { radius: 3.5, color: colour("return"), weight: 1.2, fillColor: "#fff", fillOpacity: 1 }));
  }
  next.forEach((place, rank) => {
    const [where, color] = [spot(place.lat, place.lon), colour(place.new ? "explore" : "return")];
    const radius = 4 + 34 * Math.sqrt(place.p);
    const circle = add(L.circleMarker(where, { radius, color, weight: 1.5, fillOpacity: 0.25 }));
    if (rank && place.p < 0.05) return;
    add(L.polyline([spot(at.lat, at.lon), where], { color, weight: 1 + 4 * place.p, opacity: 0.5 }));
    circle.bindTooltip(element("span", "", `${label(place.place)} · ${percent(place.p)}`), { permanent: true });
    bounds.extend(where);
  });
  return bounds;
}

// Put each label on a side of its place where it covers no likelier place's, or else hide it.
export function arrangeLabels(layer) {
  const [view, ...taken] = [$("map"), $("all"), ...$("map").querySelectorAll(".leaflet-control")].map((part) => part.getBoundingClientRect());
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const holds = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;
  for (const circle of layer.getLayers().filter((shape) => shape.getTooltip())) {
    const [label, gap] = [circle.getTooltip(), circle.getRadius() - 4];
    const sides = { top: [0, -gap], bottom: [0, gap], right: [gap, 0], left: [-gap, 0], center: [0, 0] };
    const fits = Object.entries(sides).some(([direction, offset]) => {
      L.setOptions(label, { direction, offset });
      label.update();
      const box = label.getElement().getBoundingClientRect();
      return holds(view, box) && !taken.some((other) => overlap(box, other)) && taken.push(box);
    });
    label.getElement().style.visibility = fits ? "" : "hidden";
  }
}

// Return the south-west and north-east corners of a zone.
export function square({ lat, lon, side_m }) {
  const north = side_m / 2 / M_PER_DEGREE;
  const half = north / Math.cos((lat * Math.PI) / 180);
  return [[lat - north, lon - half], [lat + north, lon + half]];
}

// Return a short name for a place that means the same for every user. A cell, or a place of Google's,
// is named by the end of its id.
export function placeName(place) {
  if (CELL.test(place)) return `spot ${place.match(/\d{1,3}(?=-|$)/g).join("-")}`;
  return /^ChIJ[\w-]{15,}$/.test(place) ? `spot ${place.slice(-5)}` : place;
}

// Describe the distance and direction between two points, such as "1.2 km NE".
function way(from, to) {
  const metres = L.latLng(from.lat, from.lon).distanceTo([to.lat, to.lon]);
  const turn = Math.atan2(east(from.lon, to.lon) * Math.cos((from.lat * Math.PI) / 180), to.lat - from.lat);
  return metres < 50 ? "here" : `${(metres / 1000).toFixed(1)} km ${COMPASS.at(Math.round((4 * turn) / Math.PI))}`;
}

// Return how many degrees east one longitude is of another, by the shorter way round the globe.
export const east = (from, to) => to - from - 360 * Math.round((to - from) / 360);
