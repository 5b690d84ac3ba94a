// Marks on a chart. Each is {version, kind, text}: a tick for a "kept" version, and a line for a "label" or
// an "event".

const COLORS = { kept: "#14a38b", label: "#14a38b", event: "#d98a1f" };
const TICK_PX = 6;
const NEAR_PX = 6;
const LONGEST_TEXT = 16;

const shortened = (text) => (text.length > LONGEST_TEXT ? `${text.slice(0, LONGEST_TEXT - 1)}…` : text);

export function drawMarks(plot, marks, fontFamily) {
  const { ctx, bbox } = plot;
  const ratio = uPlot.pxRatio;
  const bottom = bbox.top + bbox.height;
  const drawn = new Set(); // Thousands of marks may share a few hundred pixels.
  let textEnd = -Infinity;
  ctx.save();
  ctx.font = `${11 * ratio}px ${fontFamily}`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.lineWidth = ratio;
  for (const { version, kind, text } of marks) {
    const x = Math.round(plot.valToPos(version, "x", true));
    if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1 || drawn.has(kind + x)) continue;
    drawn.add(kind + x);
    ctx.strokeStyle = ctx.fillStyle = COLORS[kind];
    if (kind !== "event") ctx.fillRect(x - ratio, bottom - TICK_PX * ratio, 2 * ratio, TICK_PX * ratio);
    if (kind === "kept") continue;
    ctx.setLineDash([2 * ratio, 3 * ratio]);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bottom);
    ctx.stroke();
    if (kind === "event") {
      ctx.beginPath();
      ctx.arc(x, bbox.top - 3 * ratio, 3 * ratio, 0, 2 * Math.PI);
      ctx.fill();
      continue;
    }
    const { width } = ctx.measureText(shortened(text));
    const start = x + width + 4 * ratio > ctx.canvas.width ? x - width - 4 * ratio : x + 4 * ratio;
    if (start < textEnd) continue;
    ctx.fillText(shortened(text), start, bbox.top - ratio);
    textEnd = start + width + 4 * ratio;
  }
  ctx.restore();
}

/** The marks with a text that are under the pointer, which is `left` pixels into the plot. */
export const marksNear = (plot, marks, left) =>
  marks.filter(({ version, text }) => text && Math.abs(plot.valToPos(version, "x") - left) <= NEAR_PX);
