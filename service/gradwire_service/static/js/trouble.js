// Says so while the page may be out of date.

const troubles = new Map();

/** `source` is anything that names who reports. With no message, its trouble is over. */
export function report(source, message) {
  if (message) troubles.set(source, message);
  else troubles.delete(source);
  const [first] = troubles.values();
  const banner = document.getElementById("trouble");
  const text = first ? `Not up to date; trying again. ${first}` : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !first;
}
