// Draws all users on a canvas, because thousands of Leaflet markers would be too slow.

const MAX_TRAILS = 4000;
// The shortest and longest step that leaves a trail, as fractions of the world's width.
// A shorter step is GPS jitter, and a longer one is a jump.
const TRAIL_STEPS = [1e-6, 1e-4];
const PICK_PX = 18; // How close to a user a click must be to pick them, in pixels.
const STACK_PX = 7; // Dots that are this close cannot be told apart.
const MAX_COUNTED = 300; // With more users than this, the numbers of stacked dots would hide the map.

// Return the colour that page.css defines under this name.
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// The map layer of users' dots, which glide from one polled position to the next.
export class Crowd {
  // The start and end of each user's glide, by id. The world is a square of side 1.
  users = new Map();
  picked = null;
  #trails = []; // The latest steps of all users, which are drawn as a stand-in for streets.
  #movedAt = 0;
  #glideMs = 1000;
  #frame = 0;

  constructor(map) {
    this.map = map;
    [this.ground, this.dots] = [350, 450].map((zIndex) => {
      const pane = map.createPane(`canvas-${zIndex}`);
      pane.style.zIndex = zIndex;
      return pane.appendChild(document.createElement("canvas"));
    });
    map.on("move zoom resize", () => this.redraw(true));
  }

  // Start each user's dot gliding towards their new position.
  update({ users, lat, lon, staying }) {
    const now = performance.now();
    const before = this.users;
    const progress = this.#progress(now);
    this.users = new Map();
    users.forEach((id, i) => {
      const { x, y } = L.CRS.EPSG3857.latLngToPoint(L.latLng(lat[i], lon[i]), -8);
      const [fromX, fromY] = before.has(id) ? between(before.get(id), progress) : [x, y];
      this.users.set(id, { fromX, fromY, x, y, lat: lat[i], lon: lon[i], staying: staying[i] });
      const last = before.get(id);
      const step = last && Math.hypot(x - last.x, y - last.y);
      if (!staying[i] && step > TRAIL_STEPS[0] && step < TRAIL_STEPS[1]) this.#trails.push([last.x, last.y, x, y, id]);
    });
    this.#trails = this.#trails.filter((step) => this.users.has(step[4])).slice(-MAX_TRAILS);
    this.#glideMs = Math.min(now - this.#movedAt, 2000);
    this.#movedAt = now;
    this.redraw(true);
  }

  // Return the ids of the users whose dot is nearest to a point, if any is within PICK_PX.
  at({ x, y }) {
    const near = this.#spots().map((spot) => [Math.hypot(spot.left - x, spot.top - y), spot]).filter(([px]) => px < PICK_PX);
    const [[, nearest] = []] = near.toSorted(([a], [b]) => a - b);
    return near.filter(([, spot]) => areStacked(spot, nearest)).map(([, { id }]) => id).sort();
  }

  // Redraw the dots on the next frame, and with `groundToo` the grid and the trails as well.
  redraw(groundToo = false) {
    this.groundIsStale ||= groundToo;
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (this.groundIsStale) this.#drawGround();
      this.groundIsStale = false;
      if (this.#drawDots() < 1) this.redraw();
    });
  }

  // Return where each user's dot is now, in pixels.
  #spots() {
    const [place, progress] = [this.#placer(), this.#progress(performance.now())];
    return Array.from(this.users, ([id, user]) => {
      const [left, top] = place(...between(user, progress));
      return { id, left, top };
    });
  }

  #drawCounts(pen) {
    const stacks = [];
    for (const spot of this.#spots()) {
      const stack = stacks.find((other) => areStacked(other, spot));
      if (stack) stack.n++;
      else stacks.push({ ...spot, n: 1 });
    }
    Object.assign(pen, { font: "600 10px system-ui", textAlign: "center", textBaseline: "middle" });
    for (const { left, top, n } of stacks.filter((stack) => stack.n > 1)) {
      pen.fillStyle = colour("quiet");
      dot(pen, left, top, 8);
      pen.fillStyle = "#fff";
      pen.fillText(n, left, top + 0.5);
    }
  }

  #progress(now) {
    return Math.min((now - this.#movedAt) / this.#glideMs, 1);
  }

  // Return a function that maps world coordinates to pixels by the shorter way round the globe.
  #placer() {
    const side = 256 * 2 ** this.map.getZoom();
    const { min, max } = this.map.getPixelBounds();
    const middle = (min.x + max.x) / 2 / side;
    return (x, y) => [(x - Math.round(x - middle)) * side - min.x, y * side - min.y];
  }

  #cleared(canvas) {
    const { x, y } = this.map.getSize();
    const [width, height] = [x, y].map((px) => Math.round(px * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) {
      Object.assign(canvas, { width, height });
      Object.assign(canvas.style, { width: `${x}px`, height: `${y}px` });
    }
    L.DomUtil.setPosition(canvas, this.map.containerPointToLayerPoint([0, 0]));
    const pen = canvas.getContext("2d");
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, x, y);
    return pen;
  }

  #drawGround() {
    const pen = this.#cleared(this.ground);
    const { min, max } = this.map.getPixelBounds();
    const step = 64 * 2 ** (this.map.getZoom() % 1);
    pen.fillStyle = "#16202c0b";
    for (let x = Math.ceil(min.x / step) * step; x < max.x; x += step) pen.fillRect(Math.round(x - min.x), 0, 1, max.y - min.y);
    for (let y = Math.ceil(min.y / step) * step; y < max.y; y += step) pen.fillRect(0, Math.round(y - min.y), max.x - min.x, 1);
    const place = this.#placer();
    pen.strokeStyle = "#b9c5d3";
    pen.lineWidth = this.users.size > 1500 ? 0.4 : 1;
    pen.beginPath();
    for (const [fromX, fromY, x, y] of this.#trails) {
      pen.moveTo(...place(fromX, fromY));
      pen.lineTo(...place(x, y));
    }
    pen.stroke();
  }

  #drawDots() {
    const pen = this.#cleared(this.dots);
    const place = this.#placer();
    const progress = this.#progress(performance.now());
    const radius = this.users.size > 1500 ? 2 : 3.5;
    pen.globalAlpha = this.picked === null ? 0.9 : 0.5;
    for (const [staying, name] of [[1, "staying"], [0, "moving"]]) {
      pen.fillStyle = colour(name);
      for (const user of this.users.values()) {
        if (user.staying === staying) dot(pen, ...place(...between(user, progress)), radius);
      }
    }
    if (this.users.size <= MAX_COUNTED) this.#drawCounts(pen);
    pen.globalAlpha = 1;
    if (this.users.has(this.picked)) {
      for (const [fill, size] of [["#fff", 10], [colour("ink"), 7]]) {
        pen.fillStyle = fill;
        dot(pen, ...place(...between(this.users.get(this.picked), progress)), size);
      }
    }
    return progress;
  }
}

const areStacked = (a, b) => Math.abs(a.left - b.left) < STACK_PX && Math.abs(a.top - b.top) < STACK_PX;

// Return the point that a dot has reached when its glide is `progress` (0 to 1) complete.
function between({ fromX, fromY, x, y }, progress) {
  const east = x - fromX - Math.round(x - fromX);
  return [fromX + east * progress, fromY + (y - fromY) * progress];
}

function dot(pen, x, y, radius) {
  // A square costs a tenth as much to draw as a circle.
  if (radius <= 2) return pen.fillRect(x - 1.5, y - 1.5, 3, 3);
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
}
