// The server's time. Ages and deadlines would be wrong by the browser's clock.

// The Date header has whole seconds, so only a larger difference tells anything.
const LEAST_OFFSET_S = 3;

let offsetS = 0;

/** In seconds. */
export const now = () => Date.now() / 1000 + offsetS;

export function setClock(response) {
  const differenceS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  offsetS = Math.abs(differenceS) > LEAST_OFFSET_S ? differenceS + 1 : 0;
}
