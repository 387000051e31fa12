// Shows the list of users, a place's expected arrivals, and the layer of expected load.
// The server works these out only while they are asked for, so each is fetched only while shown.

import { ask } from "./access.js";
import { colour } from "./crowd.js";
import { $, byTheMinute, count, element, link, percent, say } from "./text.js";
import { placeName, square } from "./user.js";

const LISTED = 10; // How many users each list shows at a time.
const HORIZONS_MIN = [0, 15, 30, 60]; // The stops of the slider.

export class Fleet {
  #pages = [""]; // The `after` of each page of users up to the one that is shown.
  #next = null;
  #polling = null;
  #shown = new Map(); // The latest reply for each part, so that an unchanged one is not redrawn.

  // `pickUser` shows a user.
  constructor(map, pickUser) {
    Object.assign(this, { pickUser, layer: L.layerGroup().addTo(map) });
    const refresh = () => this.refresh().catch(() => {}); // The next poll reports any failure.
    $("fleet").ontoggle = $("place").onchange = $("within").onchange = $("load").onchange = $("horizon").oninput = refresh;
    $("load").checked = false; // A browser may have restored the tick from an earlier visit.
    $("earlier").onclick = () => this.#pages.length > 1 && this.#pages.pop() && refresh();
    $("later").onclick = () => this.#next && this.#next !== this.#pages.at(-1) && this.#pages.push(this.#next) && refresh();
  }

  // Offer some places in the menu of arrivals, unless it has them.
  offer(places) {
    const offered = new Set([...$("place").options].map(({ value }) => value));
    $("place").append(...places.filter((place) => !offered.has(place)).map((place) => new Option(placeName(place), place)));
  }

  // Show who is expected at a place.
  pickPlace(place) {
    this.offer([place]);
    $("place").value = place;
    $("place").onchange().then(() => $("arrivals").scrollIntoView({ block: "nearest" }));
  }

  // Refresh unless the last poll still waits, as it does while the server counts its users.
  poll() {
    this.#polling ??= this.refresh()
      .then(() => say("fleet-trouble", ""), (error) => say("fleet-trouble", `The lists are not current: ${error.message}.`))
      .finally(() => (this.#polling = null));
  }

  async refresh() {
    const minutes = HORIZONS_MIN[$("horizon").value];
    $("horizon").hidden = !$("load").checked;
    say("horizon-name", !$("load").checked ? "" : minutes ? `in ${minutes} min` : "now");
    await this.#show("users", () => this.#usersPath(), (page) => this.#showUsers(page));
    await this.#show("arrivals", () => this.#arrivalsPath(), (found) => this.#showArrivals(found));
    await this.#show("load", () => this.#loadPath(), (areas) => this.#drawLoad(areas ?? []));
  }

  // Fetch one part and draw it, unless it is unchanged, or its controls have changed meanwhile.
  async #show(part, pathNow, draw) {
    const path = pathNow();
    const reply = path ? await ask(path) : null;
    const state = JSON.stringify([path, reply], byTheMinute);
    if (path !== pathNow() || this.#shown.get(part) === state) return;
    this.#shown.set(part, state);
    draw(reply);
  }

  #usersPath() {
    return $("fleet").open && `users?${new URLSearchParams({ limit: LISTED, after: this.#pages.at(-1) })}`;
  }

  #arrivalsPath() {
    const place = $("place").value;
    return place && `places/${encodeURIComponent(place)}/arrivals?within_min=${$("within").value}&limit=${LISTED}`;
  }

  #loadPath() {
    const minutes = HORIZONS_MIN[$("horizon").value];
    // The fragment is not sent. It tells the present load from the first horizon's, which share a reply.
    return $("load").checked && `map/areas?within_min=${minutes || HORIZONS_MIN[1]}#${minutes}`;
  }

  #showUsers(page) {
    this.#next = page?.next;
    $("earlier").disabled = this.#pages.length < 2;
    $("later").disabled = !this.#next;
    const rows = (page?.users ?? []).map(({ user, state, place, label, leave, next_place, next_label, eta }) => {
      const at = (id, name) => link(name ?? placeName(id), () => this.pickPlace(id));
      const heading = !next_place ? ["on the way"] : ["to ", at(next_place, next_label)];
      const where = { staying: ["at ", at(place, label)], moving: heading, elsewhere: ["last seen at ", at(place, label)] }[state];
      const when = leave?.p50 ? `leaves ${after(page.time, leave.p50)}` : eta?.p50 ? after(page.time, eta.p50) : "";
      return this.#row(user, element("i", `dot ${state === "moving" ? state : "staying"}`), element("span", "quiet", ...where), when);
    });
    $("everyone").replaceChildren(...rows);
  }

  #showArrivals(found) {
    const range = found && found.low < found.high ? `, likely ${count(found.low)} to ${count(found.high)}` : "";
    const nobody = $("place").value ? "Nobody is expected there." : "Pick a named place here, or any place in a list.";
    say("expected", found ? `${found.expected.toFixed(1)} expected${range}; ${count(found.now)} there now.` : nobody);
    // Beside a chance under a half, the median time would lie beyond the horizon.
    const rows = (found?.users ?? []).map(({ user, p, eta }) => this.#row(user, "", element("b", "", percent(p)), p >= 0.5 && eta.p50 ? after(found.time, eta.p50) : ""));
    $("coming").replaceChildren(...rows);
  }

  #row(user, mark, middle, when) {
    return element("li", "", element("span", "", mark, link(user, () => this.pickUser(user))), middle, element("span", "quiet", when));
  }

  #drawLoad(areas) {
    const loadOf = (area) => (Number($("horizon").value) ? area.expected : area.now);
    const most = Math.max(1, ...areas.flatMap((area) => [area.now, area.expected]));
    this.layer.clearLayers();
    for (const area of areas.filter((each) => loadOf(each) >= 0.1)) {
      const style = { color: colour("load"), weight: area.label ? 2 : 0, fillOpacity: 0.08 + 0.5 * (loadOf(area) / most), className: "load" };
      const shape = area.label ? L.circleMarker([area.lat, area.lon], { ...style, radius: 14 }) : L.rectangle(square(area), style);
      const text = `${area.label ?? "This zone"}: ${count(area.now)} now, ${area.expected.toFixed(1)} in ${area.within_min} min, ${area.arrivals.toFixed(1)} arriving`;
      shape.bindTooltip(element("span", "", text)).addTo(this.layer);
      if (area.label) shape.on("click", () => this.pickPlace(area.label));
    }
  }
}

// Describe how long after one time another is, such as "in 25 min".
function after(now, time) {
  const minutes = Math.round((Date.parse(time) - Date.parse(now)) / 60_000);
  return minutes < 1 ? "about now" : minutes < 100 ? `in ${minutes} min` : `in ${Math.round(minutes / 60)} h`;
}
