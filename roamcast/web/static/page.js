// The map page. Each second it fetches everyone's position, and the picked user's details.

import { Crowd } from "./crowd.js";
import { Fleet } from "./fleet.js";
import { $, byTheMinute, count, element, percent, say } from "./text.js";
import { east, showUser } from "./user.js";

const POLL_MS = 1000;
const RATE_POLLS = 5; // How many polls the rate of events is averaged over.
const LISTED_UNASKED = 1000; // With more users than this, their list starts closed, since it takes work.

const map = L.map("map", { zoomAnimation: false, zoomSnap: 0.25, maxZoom: 19 }).setView([20, 0], 2);
map.attributionControl.setPrefix("Leaflet");
L.control.scale({ imperial: false }).addTo(map);
const crowd = new Crowd(map);
const layer = L.layerGroup().addTo(map);
const fleet = new Fleet(map, ask, pick);
const polls = [];
let tiles, shown, framed;

class Refused extends Error {}

// Fetch JSON from the server, or null if it has no such thing. Throws Refused if it denies access.
async function ask(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(15_000) });
  if (reply.ok) return reply.json();
  if (reply.status === 404) return null;
  throw new ([401, 403].includes(reply.status) ? Refused : Error)((await reply.json()).error);
}

async function poll() {
  try {
    if (!document.hidden) {
      showEveryone(await ask("map/everyone"));
      await refreshUser();
      fleet.poll();
    }
  } catch (error) {
    if (error instanceof Refused) return logIn(error.message);
    say("status", "no connection; trying again");
    $("status").className = "lost";
  }
  setTimeout(poll, POLL_MS);
}

function logIn(why) {
  say("status", "locked");
  say("login-why", sessionStorage.getItem("token") ? `That token was refused: ${why}.` : "Enter the server's ROAMCAST_TOKEN.");
  $("login").hidden = false;
  $("token").focus();
}

function showEveryone(everyone) {
  const { users, lat, lon, latest_ms, events, clock_ms, models, rejections } = everyone;
  if (users.length && !crowd.users.size) {
    frame(most(lat, lon));
    $("fleet").open = users.length <= LISTED_UNASKED;
  }
  fleet.offer(everyone.places);
  crowd.update(everyone);
  tiles ??= L.tileLayer(everyone.tiles, { maxZoom: 19, referrerPolicy: "origin", attribution: credit(everyone.tiles) });
  say("tile-host", `from ${everyone.tiles.split("/")[2]}`);
  $("empty").hidden = users.length > 0;

  const style = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
  say("status", latest_ms ? `latest fix ${new Date(latest_ms).toLocaleString("en-GB", style)}` : "waiting for locations");
  $("status").className = "";
  const [first] = polls;
  if (polls.push({ events, clock_ms }) > RATE_POLLS) polls.shift();
  say("users", count(users.length));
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

// Return bounds that leave out the furthest few users, who would shrink the rest to a dot.
function most(lat, lon) {
  const [south, north] = middle(lat);
  const [west, far] = middle(lon.map((each) => lon[0] + east(lon[0], each)));
  return L.latLngBounds([south, west], [north, far]);
}

// Return the 2nd and 98th percentiles of the values.
function middle(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const outliers = Math.floor(sorted.length / 50);
  return [sorted[outliers], sorted.at(-1 - outliers)];
}

function frame(bounds) {
  const margin = Math.min(map.getSize().x, map.getSize().y) / 6;
  map.fitBounds(bounds, { padding: [margin, margin], maxZoom: 15, animate: false });
}

async function refreshUser() {
  const id = crowd.picked;
  if (id === null) return;
  const user = await ask(`map/user?${new URLSearchParams({ id })}`);
  const now = crowd.users.get(id);
  // On the way, distances are from the latest position, so they change with it.
  const latest = user?.enroute && now ? { lat: now.lat, lon: now.lon } : null;
  if (id !== crowd.picked || shown === (shown = JSON.stringify([user, latest], byTheMinute))) return;
  const bounds = showUser(user, latest, layer, (place) => fleet.pickPlace(place)) ?? L.latLngBounds([]);
  if (now) bounds.extend([now.lat, bounds.isValid() ? bounds.getWest() + east(bounds.getWest(), now.lon) : now.lon]);
  else if (!user) say("now", "There is no such user.");
  if (!framed && bounds.isValid()) frame(bounds);
  framed = true;
}

function pick(id) {
  [crowd.picked, shown, framed] = [id, undefined, false];
  layer.clearLayers();
  crowd.redraw();
  say("name", id);
  say("now", "");
  $("forecast").hidden = true;
  $("user").hidden = id === null;
  $("hint").hidden = id !== null;
  refreshUser().catch(() => {}); // The next poll reports any failure.
}

map.on("click", ({ containerPoint }) => {
  const id = crowd.at(containerPoint);
  if (id !== null) pick(id);
});
map.on("mousemove", ({ containerPoint }) => {
  const id = crowd.at(containerPoint);
  $("map").style.cursor = id === null ? "" : "pointer";
  $("map").title = id ?? "";
});
$("close").onclick = () => pick(null);
$("anyone").onclick = () => pick([...crowd.users.keys()][Math.floor(Math.random() * crowd.users.size)] ?? null);
$("search").oninput = ({ target: { value }, inputType }) => {
  if (inputType !== "insertText" && crowd.users.has(value)) pick(value);
  const matches = [...crowd.users.keys()].filter((id) => id.toLowerCase().includes(value.toLowerCase()));
  $("matches").replaceChildren(...matches.slice(0, 20).map((id) => new Option(id, id)));
};
$("find").onsubmit = (event) => {
  event.preventDefault();
  pick($("search").value || null);
};
$("streets").onchange = ({ target }) => (target.checked ? tiles?.addTo(map) : tiles?.remove());
$("streets").checked = false; // A browser may have restored the tick from an earlier visit.
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("login").hidden = true;
  poll();
};

const address = new URL("locations", location.href).href;
say("address", address);
const example = { user: "me", time: new Date().toISOString(), lat: 45.764, lon: 4.8357, place: "home" };
say("example", `curl ${address} -d '${JSON.stringify(example)}'`);
if (location.hash.startsWith("#token=")) {
  sessionStorage.setItem("token", decodeURIComponent(location.hash.slice("#token=".length)));
  history.replaceState(null, "", location.pathname);
}
poll();
