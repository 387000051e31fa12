// Keeps what matters in view, until the viewer moves the map themselves.

import { east } from "./user.js";

export class View {
  #isFollowing = true;
  #isFramed = false;
  #isMoving = false; // Whether it is this class that moves the map.

  constructor(map) {
    this.map = map;
    map.on("movestart", () => (this.#isFollowing &&= this.#isMoving));
  }

  // Frame the next bounds that `follow` is given, wherever the map is now.
  restart() {
    [this.#isFollowing, this.#isFramed] = [true, false];
  }

  // Frame some bounds if they have left the view.
  follow(bounds) {
    if (!this.#isFollowing || !bounds.isValid() || (this.#isFramed && this.map.getBounds().contains(bounds))) return;
    const margin = Math.min(this.map.getSize().x, this.map.getSize().y) / 6;
    this.#isMoving = this.#isFramed = true;
    this.map.fitBounds(bounds, { padding: [margin, margin], maxZoom: 15, animate: false });
    this.#isMoving = false;
  }
}

// Return bounds around some users, without the given share of them on each side.
export function around(users, leftOut) {
  if (!users.length) return L.latLngBounds([]);
  const middle = (values) => {
    const [sorted, outliers] = [values.toSorted((a, b) => a - b), Math.floor(values.length * leftOut)];
    return [sorted[outliers], sorted.at(-1 - outliers)];
  };
  const [south, north] = middle(users.map(({ lat }) => lat));
  const [west, far] = middle(users.map(({ lon }) => users[0].lon + east(users[0].lon, lon)));
  return L.latLngBounds([south, west], [north, far]);
}
