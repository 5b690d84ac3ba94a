// The server's key. It lasts as long as the tab, and is sent only as a header.

const ITEM = "gradwire-key";

export const storedKey = () => sessionStorage.getItem(ITEM);

export const forgetKey = () => sessionStorage.removeItem(ITEM);

export function storeKey(key) {
  if (!/^[ -~]+$/.test(key)) return; // A header can hold nothing else, so neither can a key.
  sessionStorage.setItem(ITEM, key);
  dispatchEvent(new Event("keychange"));
}

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // Its % is the key's own.
  }
}

/** Moves `key=` from the address to the tab. URLSearchParams would turn a + in the key into a space. */
export function takeKeyFromLink() {
  const parts = location.hash.slice(1).split("&");
  const given = parts.find((part) => part.startsWith("key="));
  if (!given) return;
  history.replaceState(null, "", `#${parts.filter((part) => !part.startsWith("key=")).join("&")}`);
  storeKey(unescaped(given.slice("key=".length)));
}
