// One site of the study that study.py starts. The link's fragment, which browsers do not send, holds its token.

import { Client, floats } from "../dist/index.js";
import { descend } from "./model.js";
import { draw } from "./picture.js";

const LABEL = 0;
const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));

// This site's data: a disc around (1, 0), filled as a sunflower is.
const points = Array.from({ length: 60 }, (_, n) => {
  const radius = 0.7 * Math.sqrt(n / 60);
  return [1 + radius * Math.cos(n * GOLDEN_ANGLE), radius * Math.sin(n * GOLDEN_ANGLE)];
});

const canvas = /** @type {HTMLCanvasElement} */ (document.querySelector("canvas"));
const progress = /** @type {HTMLElement} */ (document.querySelector("#progress"));

/** @param {string} text */
function say(text) {
  progress.textContent = text;
}

async function participate() {
  const link = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!link.url || !link.session || !link.token) {
    throw new Error("open the whole link that study.py prints");
  }
  const session = new Client(link.url, { api_key: link.token, warn: say }).session(link.session);
  const { settings } = await session.status();
  const { rounds } = /** @type {{ rounds: number }} */ (settings.metadata);

  for await (const round of session.rounds({ until_version: rounds })) {
    const { epochs, lr } = /** @type {{ epochs: number, lr: number }} */ (round.config);
    const weights = floats(round.parameters, "weights");
    draw(canvas, weights, points);
    const [loss] = Array.from({ length: epochs }, () => descend(weights, points, LABEL, lr));
    say(`Round ${round.version + 1} of ${rounds}, as ${round.client}: the loss here is ${loss.toFixed(3)}.`);
    await round.report({ loss }, { weight: points.length });
    await round.submit({ weights }, { weight: points.length });
  }

  const result = await session.parameters();
  draw(canvas, floats(result.parameters, "weights"), points);
  say(`Done after ${result.version} rounds.`);
}

participate().catch((error) => say(`Stopped: ${error.message}`));
