// Asks the server with the viewer's token, and locks the page when that is refused.

import { $, say } from "./text.js";

export class Refused extends Error {}

const token = () => sessionStorage.getItem("token");

// Fetch JSON from the server, or null if it has no such thing. With `put`, send that as JSON, and
// throw if there is no such thing. Throws Refused if the server denies access.
export async function ask(path, put) {
  // A header holds bytes, so a token with any other character than ASCII goes as UTF-8.
  const bytes = new TextEncoder().encode((token() ?? "").replace(/\p{Cc}/gu, ""));
  const headers = token() ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
  const sent = put && { method: "PUT", body: JSON.stringify(put) };
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(15_000), ...sent });
  if (reply.ok) return reply.json();
  if (reply.status === 404 && !put) return null;
  const { error } = await reply.json();
  if (reply.status === 401) throw new Refused("it is wrong, or the server has a new one");
  throw new (reply.status === 403 ? Refused : Error)(error);
}

export function lock(why) {
  say("status", "locked");
  say("login-why", token() ? `That token was refused: ${why}.` : "Enter the server's ROAMCAST_TOKEN.");
  $("login").hidden = false;
  $("sign-out").hidden = true;
  $("token").focus();
}

// Show what depends on the token. `unlock` is called when the viewer has entered one.
export function watchToken(unlock) {
  const show = () => {
    const address = new URL("locations", location.href).href;
    const fix = { user: "me", time: new Date().toISOString(), lat: 45.764, lon: 4.8357, place: "home" };
    const header = token() ? ` -H 'Authorization: Bearer ${token().replaceAll("'", "'\\''")}'` : "";
    say("address", address);
    say("example", `curl ${address}${header} -d '${JSON.stringify(fix)}'`);
    $("sign-out").hidden = !token();
  };
  $("login").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", $("token").value.trim());
    $("login").reset();
    $("login").hidden = true;
    show();
    unlock();
  };
  $("sign-out").onclick = () => {
    sessionStorage.clear();
    location.reload();
  };
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token"));
    history.replaceState(null, "", location.pathname);
  }
  show();
}
