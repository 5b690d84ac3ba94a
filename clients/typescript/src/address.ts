/** The server's address, and the query of a request. */

import { invalid } from "./errors.js";

export const DEFAULT_URL = "http://127.0.0.1:8750";

/** With a scheme, and with no slash at its end. */
export function addressOf(given: string): string {
  const text = String(given).trim();
  const url = typeof given === "string" && URL.parse(text.includes("://") ? text : `http://${text}`);
  if (!url || !isAddress(url)) {
    // The message leaves the address out, since it may hold a password.
    throw invalid(`the server's address is text such as ${DEFAULT_URL}; a key goes in the option api_key`);
  }
  return url.origin + url.pathname.replace(/\/+$/, "");
}

function isAddress({ protocol, username, password, search, hash }: URL): boolean {
  return ["http:", "https:"].includes(protocol) && !(username || password || search || hash);
}

export function queryOf(query: object): string {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}
