// A new session, under a name that the user typed.

import { sessionLink } from "./route.js";

/** Calls `create` with the name, and shows the session. */
export async function makeSession(typed, create) {
  const name = typed.trim();
  // A browser would resolve a name of dots as a part of the path.
  if (/^\.{0,2}$/.test(name)) throw new Error("A name needs more than spaces or dots.");
  try {
    await create(name);
  } catch (error) {
    throw error.code === "already_exists" ? new Error("A session has that name already.") : error;
  }
  location.hash = sessionLink(name);
}
