// The form in which the viewer names one of the picked user's places.

import { ask } from "./access.js";
import { $, plural, say } from "./text.js";

let offered, known;

// Offer a user's places, the most visited first. `label` gives the name of a place.
export function offerPlaces(places, label) {
  known = places;
  const options = places.map(({ place, visits }) => [`${label(place)} (${plural(visits, "visit")})`, place]);
  // Replacing the options would close the menu under the viewer's finger.
  if (offered === (offered = JSON.stringify(options))) return;
  const chosen = $("named").value;
  $("named").replaceChildren(...options.map((option) => new Option(...option)));
  if (places.some(({ place }) => place === chosen)) $("named").value = chosen;
}

export function startNaming(place) {
  $("named").value = place;
  $("named").onchange();
  $("new-name").focus();
}

// `user` returns the id of the picked user. `point` is called with the place that is chosen, and
// `named` once a name is stored.
export function watchNaming(user, point, named) {
  $("named").onchange = () => point(known.find(({ place }) => place === $("named").value));
  $("naming").onsubmit = async (event) => {
    event.preventDefault();
    const name = $("new-name").value.trim() || null;
    try {
      await ask(`users/${encodeURIComponent(user())}/places/${encodeURIComponent($("named").value)}`, { name });
      $("new-name").value = "";
      say("naming-result", name ? "The name is saved." : "The place has no name of yours now.");
      named();
    } catch (error) {
      say("naming-result", `The name was not saved: ${error.message}.`);
    }
  };
}
