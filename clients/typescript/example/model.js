// Softmax regression on points of the plane. The weights have one row a class: for x, for y, and a bias.

export const CLASSES = 3;
const INPUTS = 3;

/**
 * Each class's probability at a point.
 * @param {Float32Array | Float64Array} weights
 * @param {number[]} point
 */
export function predict(weights, [x, y]) {
  const scores = Array.from({ length: CLASSES }, (_, k) => {
    const [forX, forY, bias] = weights.subarray(INPUTS * k);
    return Math.exp(forX * x + forY * y + bias);
  });
  const total = scores.reduce((sum, score) => sum + score);
  return scores.map((score) => score / total);
}

/**
 * One step of gradient descent, in place, on points of one class. It returns the loss before the step.
 * @param {Float32Array | Float64Array} weights
 * @param {number[][]} points
 * @param {number} label
 * @param {number} lr
 */
export function descend(weights, points, label, lr) {
  const predictions = points.map((point) => predict(weights, point));
  let loss = 0;
  for (const [n, [x, y]] of points.entries()) {
    loss -= Math.log(predictions[n][label]) / points.length;
    for (const [k, probability] of predictions[n].entries()) {
      const error = probability - Number(k === label);
      for (const [i, input] of [x, y, 1].entries()) {
        weights[INPUTS * k + i] -= (lr * error * input) / points.length;
      }
    }
  }
  return loss;
}
