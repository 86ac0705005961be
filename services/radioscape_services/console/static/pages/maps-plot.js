// The plot of one floor: heat map, floor plan and markers, with a color bar and a legend.
import { COLORMAP, computeTicks, getThemeColor, h, setChildren } from "../components.js";
import { createFloorView } from "../floor-view.js";

export const STALE_AFTER_S = 15; // a phone scans only every few seconds

// Byte values of a heat map's cells; maps.py encodes them.
const CELL_OUTSIDE = 0;
const CELL_UNDETECTED = 1;
const CELL_MIN = 2;
const CELL_MAX = 255;

const UNDETECTED_RGB = [150, 154, 160];
const DEVICE_COLOR = "#ff7a33";
const MAX_LABELS = 12;

/** Return an element with `.render({ heatMap, floorPlan, sensors, suggestions, fixes })`. Without `heatMap`, the sensors set the bounds. */
export function createMapPlot() {
  const canvas = createFloorView("The radio map");
  const colorScale = h("div.scale");
  const legend = h("div.key");
  const element = h("div.picture", null, h("div.legend", null, colorScale, legend), canvas);
  const getHeatImage = memoizeLast(decodeHeatImage);
  const getTintedMask = memoizeLast(tintMask);

  element.render = ({ heatMap, floorPlan, sensors, suggestions, fixes }) => {
    const heatImage = heatMap && getHeatImage(heatMap);
    const markersM = [...sensors.map((sensor) => [sensor.x_m, sensor.y_m]), ...suggestions.map((suggestion) => suggestion.xy_m)];
    const cornersM = [heatMap?.bounds_m, floorPlan?.extentM].flatMap((box) => (box ? [box.slice(0, 2), box.slice(2)] : []));
    canvas.ariaLabel = heatMap ? `Heat map: ${formatTitle(heatMap)}, from ${heatMap.range.map(Math.round).join(" to ")}` : "The sensors, and the emitters that they locate";
    const marginFraction = heatMap ? Math.max(0.02, 12 / canvas.clientWidth) : 0.1; // fits a marker at the edge
    const boundsM = computeBounds([...cornersM, ...markersM], marginFraction);
    canvas.draw(boundsM, (context, toPixels) => {
      const framePx = [...toPixels(boundsM[0], boundsM[3]), toPixels(boundsM[2], 0)[0]];
      const drawName = (xM, yM, text) => drawLabel(context, toPixels(xM, yM), text, framePx);
      const drawLayer = (image, [x0, y0, x1, y1]) => {
        const [left, top] = toPixels(x0, y1);
        const [right, bottom] = toPixels(x1, y0);
        context.save();
        context.transform(right - left, 0, 0, bottom - top, left, top); // also mirrors a floor plan whose edges are swapped
        context.imageSmoothingEnabled = image !== heatImage;
        if (image !== heatImage) Object.assign(context, { shadowColor: getThemeColor("card"), shadowBlur: 2 });
        context.drawImage(image, 0, 0, 1, 1);
        context.restore();
      };
      if (heatMap) drawLayer(heatImage, heatMap.bounds_m);
      if (floorPlan) drawLayer(getTintedMask(floorPlan.lineMask, getThemeColor("text")), floorPlan.extentM);
      const dotRadiusPx = heatMap?.surveyed_m.length > 300 || canvas.clientWidth < 500 ? 1.6 : 2.4;
      for (const xyM of heatMap?.surveyed_m ?? []) drawCircle(context, toPixels(...xyM), dotRadiusPx, "#fff", "#000", 0.8);
      for (const sensor of sensors) drawSensor(context, toPixels(sensor.x_m, sensor.y_m));
      for (const suggestion of suggestions) drawSuggestion(context, toPixels(...suggestion.xy_m), suggestion.rank);
      for (const fix of fixes) drawFix(context, toPixels, fix);
      if (sensors.length <= MAX_LABELS) for (const sensor of sensors) drawName(sensor.x_m, sensor.y_m, sensor.name);
      if (fixes.length <= MAX_LABELS) for (const fix of fixes) drawName(fix.x_m, fix.y_m, fix.device);
    });
    setChildren(colorScale, heatMap && createColorBar(heatMap));
    const legendEntries = [
      [heatMap, "surveyed", "Surveyed"],
      [heatImage?.hasUndetectedCells, "silent", "Seldom heard"],
      [suggestions.length, "next", "Measure next"],
      [sensors.length, "sensor", "Sensor"],
      [fixes.length, "device", "Device: in its circle 9 times in 10"],
    ];
    setChildren(legend, legendEntries.map(([isVisible, className, text]) => (isVisible ? h("span", null, h(`i.${className}`), text) : null)));
  };
  return element;
}

const formatTitle = (heatMap) =>
  ({ strongest: "Strongest level (dBm)", level: `Level of ${heatMap.transmitter} (dBm)`, uncertainty: "Uncertainty of the levels (dB)" })[heatMap.view];

/** Cache the last result of `compute`, because new fixes redraw the plot far more often than its layers change. */
function memoizeLast(compute) {
  let lastArgs, result;
  return (...args) => {
    if (args.some((arg, index) => arg !== lastArgs?.[index])) {
      result = compute(...args);
      lastArgs = args;
    }
    return result;
  };
}

function computeBounds(pointsM, marginFraction) {
  const [low, high] = [Math.min, Math.max].map((reduce) => [0, 1].map((axis) => reduce(...pointsM.map((point) => point[axis]))));
  const marginM = marginFraction * Math.max(high[0] - low[0], high[1] - low[1], 1);
  return [...low.map((edgeM) => edgeM - marginM), ...high.map((edgeM) => edgeM + marginM)];
}

function decodeHeatImage({ cells, columns }) {
  const bytes = Uint8Array.from(atob(cells), (character) => character.charCodeAt(0));
  const image = new ImageData(columns, bytes.length / columns);
  bytes.forEach((byte, index) => {
    if (byte === CELL_OUTSIDE) return;
    const rgb = byte === CELL_UNDETECTED ? UNDETECTED_RGB : COLORMAP[Math.round((255 * (byte - CELL_MIN)) / (CELL_MAX - CELL_MIN))];
    image.data.set([...rgb, 255], 4 * index);
  });
  const canvas = h("canvas", { width: image.width, height: image.height, hasUndetectedCells: bytes.includes(CELL_UNDETECTED) });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function tintMask(mask, fillStyle) {
  const context = h("canvas", { width: mask.width, height: mask.height }).getContext("2d");
  context.drawImage(mask, 0, 0);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle });
  context.fillRect(0, 0, mask.width, mask.height);
  return context.canvas;
}

function createColorBar(heatMap) {
  const [low, high] = heatMap.range;
  const colorBar = h("div.bar");
  colorBar.style.background = `linear-gradient(to right, ${COLORMAP.filter((_, index) => index % 15 === 0).map((rgb) => `rgb(${rgb})`)})`;
  for (const value of computeTicks(low, high, 7)) {
    colorBar.append(h("span", null, String(value).replace("-", "−")));
    colorBar.lastChild.style.left = `${(100 * (value - low)) / (high - low)}%`;
  }
  return [formatTitle(heatMap), colorBar];
}

function drawCircle(context, [x, y], radius, fillStyle, strokeStyle, lineWidth) {
  Object.assign(context, { fillStyle, strokeStyle, lineWidth });
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
  context.stroke();
}

/** Draw `name` above the marker at [x, y], shifted if necessary to remain inside the frame. */
function drawLabel(context, [x, y], name, [left, top, right]) {
  if (x < left || x > right || y < top) return;
  const text = name.length > 24 ? `${name.slice(0, 23)}…` : name;
  Object.assign(context, { textAlign: "center", textBaseline: "bottom", lineJoin: "round", lineWidth: 3, strokeStyle: "#000", fillStyle: "#fff" });
  const halfWidth = context.measureText(text).width / 2 + 3;
  const position = [Math.min(Math.max(x, left + halfWidth), right - halfWidth), y - top < 24 ? y + 23 : y - 9];
  context.strokeText(text, ...position);
  context.fillText(text, ...position);
}

function drawSensor(context, [x, y]) {
  Object.assign(context, { fillStyle: "#56b4e9", strokeStyle: "#000", lineWidth: 1 });
  context.fillRect(x - 5, y - 5, 10, 10);
  context.strokeRect(x - 5, y - 5, 10, 10);
}

function drawSuggestion(context, [x, y], rank) {
  drawCircle(context, [x, y], 9, "#fff", "#000", 1.5);
  Object.assign(context, { textAlign: "center", textBaseline: "middle", fillStyle: "#000" });
  context.fillText(rank, x, y + 0.5);
}

function drawFix(context, toPixels, fix) {
  const center = toPixels(fix.x_m, fix.y_m);
  const radiusPx = (fix.radius_m ?? 0) * toPixels.scale;
  context.globalAlpha = fix.age_s < STALE_AFTER_S ? 1 : 0.45;
  context.setLineDash([6, 5]); // distinguishes the circle from a floor plan's walls
  drawCircle(context, center, radiusPx, "#0000", "#0007", 3);
  drawCircle(context, center, radiusPx, "#0000", DEVICE_COLOR, 1.5);
  context.setLineDash([]);
  drawCircle(context, center, 6, DEVICE_COLOR, "#000", 1.5);
  context.globalAlpha = 1;
}
