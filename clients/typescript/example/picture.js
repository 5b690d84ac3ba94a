// Draws the model's answers over the square from -2 to 2, with this site's points on top.

import { predict } from "./model.js";

const REACH = 2;
const CELL_PX = 6;
const COLOURS = [
  [240, 170, 80],
  [110, 180, 235],
  [110, 200, 150],
];

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Float32Array | Float64Array} weights
 * @param {number[][]} points
 */
export function draw(canvas, weights, points) {
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const unitPx = canvas.width / (2 * REACH);
  for (let left = 0; left < canvas.width; left += CELL_PX) {
    for (let top = 0; top < canvas.height; top += CELL_PX) {
      const shares = predict(weights, [left / unitPx - REACH, REACH - top / unitPx]);
      const mixed = [0, 1, 2].map((channel) =>
        shares.reduce((sum, p, k) => sum + p * COLOURS[k][channel], 0),
      );
      pen.fillStyle = `rgb(${mixed.join(" ")})`;
      pen.fillRect(left, top, CELL_PX, CELL_PX);
    }
  }
  pen.fillStyle = "black";
  for (const [x, y] of points) {
    pen.beginPath();
    pen.arc((x + REACH) * unitPx, (REACH - y) * unitPx, 3, 0, 2 * Math.PI);
    pen.fill();
  }
}
