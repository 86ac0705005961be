// The plot of one waterfall view: frequency on the x axis, and age on the y axis with the newest line at the top.
import { COLORMAP, computeTicks, createCanvas, getThemeColor, h } from "../components.js";
import { getTechnologyColor } from "./spectrum-labels.js";

const MARGIN_PX = { left: 50, right: 4, top: 8, bottom: 38 };
const UNOBSERVED_COLOR = "#14171c";
const OUTLINE_COLOR = "#0b0d10";
const GAP_COLOR = "#e6e9ee";
const LABEL_HEIGHT_PX = 15;
const MIN_HATCH_HEIGHT_PX = 2.5;
const GAP_LABELS = {
  GAP_LOST: "Samples never arrived",
  GAP_SHED: "Shed: the classifiers fell behind",
  GAP_SET_ASIDE: "Set aside: classifying failed",
  GAP_NO_MODEL: "No model covers this band",
};

/** Return a canvas with `.draw(view)`. Its time axis is labeled in `unit`, of which `unitsPerSecond` equal 1 s. */
export function createWaterfallPlot(label, unit, unitsPerSecond) {
  const canvas = createCanvas(label);
  const tileCanvas = h("canvas");
  canvas.draw = (view) => {
    canvas.view = view;
    if (!view || !canvas.clientWidth) return;
    const height = innerWidth > 860 ? 440 : 300;
    const [context, width] = canvas.beginFrame(height);
    const area = { width: width - MARGIN_PX.left - MARGIN_PX.right, height: height - MARGIN_PX.top - MARGIN_PX.bottom };
    const [lowHz, highHz] = view.band_hz;
    const toX = (frequencyHz) => ((frequencyHz - lowHz) / (highHz - lowHz)) * area.width;
    const toY = (ageS) => (ageS / view.span_s) * area.height;
    const toRectangle = (minHz, maxHz, minAgeS, maxAgeS) => [toX(minHz), toY(minAgeS), toX(maxHz) - toX(minHz), toY(maxAgeS) - toY(minAgeS)];
    context.translate(MARGIN_PX.left, MARGIN_PX.top);
    drawAxes(context, view, area, toX, toY, unit, unitsPerSecond);
    context.beginPath();
    context.rect(0, 0, area.width, area.height);
    context.clip();
    context.fillStyle = UNOBSERVED_COLOR;
    context.fill();
    drawTiles(context, view, toRectangle, tileCanvas);
    const gaps = view.gaps.map(([reason, ...agesS]) => ({ text: GAP_LABELS[reason] ?? reason, color: GAP_COLOR, isGap: true, box: toRectangle(lowHz, highHz, ...agesS) }));
    const bursts = (view.bursts ?? []).map(([technology, channel, ...extent]) => ({
      text: channel == null ? technology : `${technology} ${channel}`,
      color: getTechnologyColor(technology),
      box: toRectangle(...extent),
    }));
    for (const gap of gaps) drawGap(context, gap.box, area);
    for (const burst of bursts) drawBox(context, burst);
    drawLabels(context, [...gaps, ...bursts.sort((a, b) => b.box[2] * b.box[3] - a.box[2] * a.box[3])], area);
  };
  const redraw = () => canvas.draw(canvas.view); // a paused or stale view receives no new frame that would redraw it
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(canvas);
  const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
  darkModeQuery.onchange = () => (canvas.isConnected ? redraw() : (darkModeQuery.onchange = null));
  return canvas;
}

function drawAxes(context, view, area, toX, toY, unit, unitsPerSecond) {
  context.fillStyle = getThemeColor("muted");
  context.textBaseline = "middle";
  context.textAlign = "center";
  for (const frequencyMhz of computeTicks(view.band_hz[0] / 1e6, view.band_hz[1] / 1e6, area.width / 55)) {
    const x = toX(frequencyMhz * 1e6);
    context.fillRect(x, area.height, 1, 4);
    if (x < area.width - 12) context.fillText(frequencyMhz, x, area.height + 13);
  }
  context.fillText(view.is_offset ? "MHz from the centre" : "MHz", area.width / 2, area.height + 30);
  context.textAlign = "right";
  for (const age of computeTicks(0, view.span_s * unitsPerSecond, 5)) {
    const y = toY(age / unitsPerSecond);
    context.fillRect(-4, Math.min(y, area.height - 1), 4, 1);
    context.fillText(`${age ? "−" : ""}${age} ${unit}`, -6, y);
  }
}

function drawTiles(context, view, toRectangle, tileCanvas) {
  const [minPower, maxPower] = view.levels;
  const palette = new Uint8Array(4 * 256); // quantized power 0 means unobserved, and remains transparent
  for (let power = 1; power < 256; power++) {
    const colorIndex = Math.round((255 * (power - minPower)) / (maxPower - minPower));
    palette.set([...COLORMAP[Math.min(Math.max(colorIndex, 0), 255)], 255], 4 * power);
  }
  const packedColors = new Uint32Array(palette.buffer);
  let offset = 0;
  for (const { width, lines, band_hz, ages_s } of view.tiles) {
    const image = new ImageData(width, lines);
    const pixels = new Uint32Array(image.data.buffer);
    for (let line = lines - 1; line >= 0; line--) {
      for (let column = 0; column < width; column++) pixels[line * width + column] = packedColors[view.pixels[offset++]];
    }
    Object.assign(tileCanvas, { width, height: lines });
    tileCanvas.getContext("2d").putImageData(image, 0, 0);
    const [left, top, widthPx, heightPx] = toRectangle(...band_hz, ...ages_s);
    context.drawImage(tileCanvas, left, Math.round(top), widthPx, Math.round(top + heightPx) - Math.round(top)); // rounding prevents seams
  }
}

function drawGap(context, [left, top, width, height], area) {
  const startY = Math.max(top, 0);
  const endY = Math.min(top + Math.max(height, 2), area.height);
  if (endY - startY < MIN_HATCH_HEIGHT_PX) {
    // Mark only the edges: a full-width line would cover far more time than the gap does.
    context.fillStyle = GAP_COLOR;
    for (const edgeX of [0, width - 10]) context.fillRect(edgeX, startY, 10, endY - startY);
    return;
  }
  context.save();
  context.beginPath();
  context.rect(left, startY, width, endY - startY);
  context.clip();
  context.beginPath();
  for (let x = startY - endY; x < width; x += 10) {
    context.moveTo(x, endY);
    context.lineTo(x + endY - startY, startY);
  }
  context.strokeStyle = "#9ba5b2";
  context.lineWidth = 1;
  context.stroke();
  context.restore();
}

function drawBox(context, { box, color }) {
  for (const [strokeStyle, lineWidth] of [[OUTLINE_COLOR, 3.5], [color, 1.5]]) {
    Object.assign(context, { strokeStyle, lineWidth });
    context.strokeRect(...box);
  }
}

/** Draw each distinct label once, at the first box where it overlaps no other label. More labels would cover the signals. */
function drawLabels(context, items, area) {
  const labelBounds = new Map();
  context.font = "600 11px system-ui, sans-serif";
  context.textAlign = "left";
  for (const { text, color, box, isGap } of items) {
    const width = context.measureText(text).width + 8;
    const left = Math.max(Math.min(box[0] - 1, area.width - width), 0);
    const top = Math.max(box[1] - (isGap ? 0 : LABEL_HEIGHT_PX), 0);
    const hasOverlap = [...labelBounds.values()].some((other) => Math.abs(other.top - top) < LABEL_HEIGHT_PX && other.left < left + width && left < other.left + other.width);
    if (labelBounds.has(text) || hasOverlap || box[0] > area.width || box[0] + box[2] < 0) continue;
    labelBounds.set(text, { left, top, width });
    context.fillStyle = color;
    context.fillRect(left, top, width, LABEL_HEIGHT_PX);
    context.fillStyle = OUTLINE_COLOR;
    context.fillText(text, left + 4, top + LABEL_HEIGHT_PX / 2 + 0.5);
  }
}
