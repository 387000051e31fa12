// The map page. Each second it fetches everyone's position, and the picked user's details.

import { ask, lock, Refused, watchToken } from "./access.js";
import { Crowd } from "./crowd.js";
import { Fleet } from "./fleet.js";
import { watchNaming } from "./naming.js";
import { $, byTheMinute, count, element, link, percent, say } from "./text.js";
import { arrangeLabels, east, showUser } from "./user.js";
import { around, View } from "./view.js";

const POLL_MS = 1000;
const RATE_POLLS = 5; // How many polls the rate of events is averaged over.
const LISTED_UNASKED = 1000; // With more users than this, their list starts closed, since it takes work.
const MATCHES = 8; // How many of the users who match a search are offered.
const OUTLIERS = 0.02; // This share of users on each side is left out of view, or the rest might shrink to a dot.

const map = L.map("map", { zoomAnimation: false, zoomSnap: 0.25, maxZoom: 19 }).setView([20, 0], 2);
map.attributionControl.setPrefix("Leaflet");
L.control.scale({ imperial: false }).addTo(map);
const crowd = new Crowd(map);
const layer = L.layerGroup().addTo(map);
const fleet = new Fleet(map, pick);
const view = new View(map);
const chooser = L.popup({ maxHeight: 150, autoPanPadding: [50, 8] }).on("remove", () => chooser.setContent(""));
const pointer = L.circleMarker([0, 0], { radius: 16, fill: false, interactive: false, className: "pointer" });
const polls = [];
let tiles, shown, matched;

async function poll() {
  try {
    if (!document.hidden) {
      const isFirst = !polls.length;
      showEveryone(await ask("map/everyone"));
      if (isFirst && sessionStorage.getItem("picked")) pick(sessionStorage.getItem("picked"));
      await refreshUser();
      fleet.poll();
    }
  } catch (error) {
    // Only loading the page afresh is sure to leave no position or name in it.
    if (error instanceof Refused) return polls.length ? location.reload() : lock(error.message);
    say("status", "no connection; trying again");
    $("status").className = "lost";
  }
  setTimeout(poll, POLL_MS);
}

function showEveryone(everyone) {
  const { users, latest_ms, events, clock_ms, models, rejections } = everyone;
  if (users.length && !crowd.users.size) $("fleet").open = users.length <= LISTED_UNASKED;
  fleet.offer(everyone.places);
  crowd.update(everyone);
  if (crowd.picked === null) view.follow(around([...crowd.users.values()], OUTLIERS));
  showMatches();
  if (chooser.users?.some((id) => !crowd.users.has(id))) chooser.close();
  tiles ??= L.tileLayer(everyone.tiles, { maxZoom: 19, referrerPolicy: "origin", attribution: credit(everyone.tiles) })
    .on("tileerror", () => ($("tile-trouble").hidden = false))
    .on("loading remove", () => ($("tile-trouble").hidden = true));
  say("tile-host", `from ${everyone.tiles.split("/")[2]}`);
  $("empty").hidden = users.length > 0;

  const style = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
  say("status", latest_ms ? `latest fix ${new Date(latest_ms).toLocaleString("en-GB", style)}` : "waiting for locations");
  $("status").className = "";
  const [first] = polls;
  if (polls.push({ events, clock_ms }) > RATE_POLLS) polls.shift();
  say("users", count(users.length));
  say("users-noun", users.length === 1 ? "user shown" : "users shown");
  say("events", count(Math.max(first ? (1000 * (events - first.events)) / (clock_ms - first.clock_ms) || 0 : 0, 0)));
  say("forecasts", count(everyone.forecasts));
  const reasons = Object.entries(rejections).map(([reason, n]) => `${count(n)} ${reason.replaceAll("_", " ")}`);
  say("rejections", `Rejected, of ${count(events)} events: ${reasons.join(", ") || "none"}.`);

  const rows = Object.entries(models).map(([name, { place, decision, falling }]) => {
    const top = element("td", falling ? "miss" : "", `${falling ? "falling: " : ""}${percent(place)}`);
    return element("tr", "", element("td", "", name), top, element("td", "", percent(decision)));
  });
  $("models").tBodies[0].replaceChildren(...rows);
  $("models").hidden = !rows.length;
  $("unscored").hidden = rows.length > 0;
}

const credit = (url) => (url.includes("openstreetmap") ? '© <a href="https://www.openstreetmap.org/copyright">OpenStreetMap</a> contributors' : "");

async function refreshUser() {
  const id = crowd.picked;
  if (id === null) return;
  const user = await ask(`map/user?${new URLSearchParams({ id })}`);
  const now = crowd.users.get(id);
  const latest = now && { lat: now.lat, lon: now.lon };
  // On the way, distances are from the latest position, so they change with it.
  const state = JSON.stringify([user, user?.enroute || !user ? latest : null], byTheMinute);
  if (id !== crowd.picked || shown === (shown = state)) return;
  clearUser();
  $("forecast").hidden = !user;
  const bounds = user ? showUser(user, latest, layer, (place) => fleet.pickPlace(place)) : L.latLngBounds([]);
  if (!user) say("now", now ? "No visit yet. The first forecast comes once they have stayed somewhere." : "There is no such user.");
  if (now) bounds.extend([now.lat, bounds.isValid() ? bounds.getWest() + east(bounds.getWest(), now.lon) : now.lon]);
  if (!user) pointer.remove();
  view.follow(user || now ? bounds : around([...crowd.users.values()], OUTLIERS));
  arrangeLabels(layer);
}

function clearUser() {
  layer.clearLayers();
  say("now", "");
  say("profile", "");
}

function pick(id) {
  [crowd.picked, shown] = [id, undefined];
  if (id === null) sessionStorage.removeItem("picked");
  else sessionStorage.setItem("picked", id);
  clearUser();
  chooser.close();
  pointer.remove();
  crowd.redraw();
  view.restart();
  for (const form of ["find", "naming"]) $(form).reset();
  showMatches();
  say("name", id);
  say("naming-result", "");
  $("forecast").hidden = true;
  $("user").hidden = id === null;
  $("hint").hidden = id !== null;
  document.querySelector("aside").scrollTo(0, 0);
  refreshUser().catch(() => {}); // The next poll reports any failure.
}

function pointAt({ lat, lon }) {
  pointer.setLatLng([lat, lon]).addTo(map);
  map.panInside([lat, lon], { padding: [40, 40], animate: false });
}

const choices = (ids) => ids.map((id) => element("li", "", link(id, () => pick(id))));

// List the users whose ids hold the text in the search box, and return their ids.
function showMatches() {
  const text = $("search").value.trim().toLowerCase();
  const ids = text ? [...crowd.users.keys()].filter((id) => id.toLowerCase().includes(text)).sort().slice(0, MATCHES) : [];
  if (matched !== (matched = JSON.stringify(ids))) $("matches").replaceChildren(...choices(ids));
  return ids;
}

map.on("click", ({ containerPoint, latlng }) => {
  const ids = (chooser.users = crowd.at(containerPoint));
  if (ids.length === 1) pick(ids[0]);
  else if (ids.length) chooser.setLatLng(latlng).setContent(element("ul", "choices", ...choices(ids))).openOn(map);
});
map.on("mousemove", ({ containerPoint }) => {
  const ids = crowd.at(containerPoint);
  $("map").style.cursor = ids.length ? "pointer" : "";
  $("map").title = ids.length > 1 ? `${count(ids.length)} users` : (ids[0] ?? "");
});
map.on("moveend", () => arrangeLabels(layer));
$("close").onclick = () => pick(null);
$("all").onclick = () => {
  pick(null);
  view.follow(around([...crowd.users.values()], 0));
};
$("anyone").onclick = () => pick([...crowd.users.keys()][Math.floor(Math.random() * crowd.users.size)] ?? null);
$("search").oninput = showMatches;
$("find").onsubmit = (event) => {
  event.preventDefault();
  // An id that matches nobody here may still be of a user whom the map leaves out.
  const [text, ids] = [$("search").value, showMatches()];
  if (crowd.users.has(text) || !ids.length) pick(text || null);
  else if (ids.length === 1) pick(ids[0]);
};
$("streets").onchange = ({ target }) => (target.checked ? tiles?.addTo(map) : tiles?.remove());
$("streets").checked = false; // A browser may have restored the tick from an earlier visit.
watchNaming(() => crowd.picked, pointAt, refreshUser);
watchToken(poll);
poll();
