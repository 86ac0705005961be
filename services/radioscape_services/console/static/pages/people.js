// The People page: a site's nodes, links and live tracks, and its calibration.
import { fetchJson, poll } from "../api.js";
import {
  createBadge, createCard, createEmptyState, createErrorAlert, createFreshnessBadges, createMetricList, createSelect,
  createSwatch, createTable, formatNumber, getPaletteColor, getThemeColor, h, setChildren,
} from "../components.js";
import { createFloorView } from "../floor-view.js";
import { createCalibrationWizard } from "./people-calibration.js";

const MARGIN_M = 0.5;
const MIN_DELIVERY_RATIO = 0.7; // a link or node below it is displayed as lossy
const MAX_LINK_LINES = 400;

export default function mountPeoplePage(main, signal) {
  let details, liveTracks;
  const floorView = createFloorView("Plan of the room, with nodes, links and people. The tables beside it hold the same.");
  const wizard = createCalibrationWizard(floorView, signal);
  const siteSelect = createSelect("Site", () => {
    details = liveTracks = undefined;
    wizard.reset();
  });
  const badges = h("span.controls");
  const summaryPanel = h("div.stack");
  const nodePanel = h("div");
  const errorAlert = createErrorAlert();
  const placeholderCard = createCard("People", null, createEmptyState("No sensor network has sent anything yet.", "radioscape stream --nodes NODES.csv --site room LINKS"));
  const legend = h("p.muted", null, "Squares are nodes, and dashed links lose packets. The glow is where someone probably is.");
  const columns = h("div.columns", null,
    h("div.stack", null, createCard("People", [badges, siteSelect], floorView, legend), wizard.element),
    h("div.stack", null, createCard("Now", null, summaryPanel), createCard("Nodes and links", null, nodePanel)),
  );
  placeholderCard.hidden = columns.hidden = true;
  main.append(errorAlert, placeholderCard, columns);
  const buildQuery = () => new URLSearchParams({ site: siteSelect.value });

  poll(signal, 1000, async () => {
    siteSelect.setOptions((await fetchJson("people/sites", { signal })).sites);
    placeholderCard.hidden = Boolean(siteSelect.value);
    columns.hidden = !siteSelect.value;
    if (!siteSelect.value) return;
    const response = await fetchJson(`people/site?${buildQuery()}`, { signal });
    if (response.site.name !== siteSelect.value) return;
    details = response;
    wizard.update(details);
    setChildren(badges, createFreshnessBadges(details.activity.silent_s ?? Infinity, details.activity.simulated || details.tracker?.simulated));
    setChildren(nodePanel, createNodeTable(details));
  }, errorAlert.setError);

  poll(signal, 200, async () => {
    if (!details) return;
    liveTracks = await fetchJson(`people/live?${buildQuery()}`, { signal }).finally(() => details && drawSite(floorView, details, liveTracks, wizard.getMarkers()));
    if (!details) return;
    setChildren(summaryPanel, ...createTrackSummary(details, liveTracks));
  });
}

const getLatestMoment = (details, liveTracks) => (liveTracks?.site === details.site.name && liveTracks.moments[0]) || details.activity.latest?.moments[0];

function createTrackSummary(details, liveTracks) {
  if (!details.tracker) return [createEmptyState("This site is not calibrated. Use the guide on this page, or:", "radioscape track calibrate --site NAME")];
  const people = getLatestMoment(details, liveTracks)?.people ?? [];
  const expectedError = `${details.tracker.tested ? "" : "about "}${formatNumber(details.tracker.expected_error_m, 2)} m`;
  const rows = people.map(({ track, x_m, y_m }) => [h("span", null, createSwatch(getPaletteColor(track)), `Person ${track}`), formatNumber(x_m, 1), formatNumber(y_m, 1)]);
  const eventLines = liveTracks.events.slice(0, 4).map((event) => h("div", null, `Person ${event.track} ${event.entered ? "entered" : "left"} ${event.zone}`));
  return [
    createMetricList([["People", people.length], ["Error to expect", expectedError]]),
    liveTracks.problem && h("p.error", null, liveTracks.problem),
    rows.length > 0 && createTable(["Track", "#x, m", "#y, m"], rows),
    eventLines.length > 0 && h("div.muted", null, eventLines),
  ];
}

function createNodeTable({ site, links, activity }) {
  const deadNodes = activity.latest?.moments[0]?.dead_nodes ?? [];
  const computeMean = (values) => (values.length ? values.reduce((sum, value) => sum + value) / values.length : null);
  return createTable(["Node", "State", "#Heard", "#dBm"], site.nodes.map(({ name }) => {
    const nodeLinks = links.filter(({ link }) => link.sender === name || link.receiver === name);
    const deliveryRatio = computeMean(nodeLinks.map((linkStats) => linkStats.heard_share)) ?? 0;
    const isDead = deadNodes.includes(name) || !deliveryRatio;
    const badge = isDead ? createBadge("Dead", "bad") : deliveryRatio < MIN_DELIVERY_RATIO ? createBadge("Lossy", "warn") : createBadge("Well", "good");
    return [name, badge, `${formatNumber(100 * deliveryRatio)}%`, formatNumber(computeMean(nodeLinks.flatMap((linkStats) => linkStats.rssi_dbm ?? [])))];
  }));
}

function drawSite(floorView, details, liveTracks, markers) {
  const { nodes, zones } = details.site;
  const moment = getLatestMoment(details, liveTracks);
  const [xs, ys] = ["x_m", "y_m"].map((axis) => nodes.map((node) => node[axis]));
  const bounds = [Math.min(...xs) - MARGIN_M, Math.min(...ys) - MARGIN_M, Math.max(...xs) + MARGIN_M, Math.max(...ys) + MARGIN_M];
  floorView.draw(bounds, (context, toPixels) => {
    const tracePath = (points) => {
      context.beginPath();
      for (const [x, y] of points) context.lineTo(...toPixels(x, y));
    };
    const drawLabel = (text, x, y, color) => {
      Object.assign(context, { fillStyle: color, textAlign: "center", textBaseline: "middle" });
      context.fillText(text, x, y, 90);
    };
    const drawMarker = (x, y, radius, color, text) => {
      Object.assign(context, { fillStyle: color, strokeStyle: getThemeColor("card"), lineWidth: 2 });
      context.beginPath();
      context.arc(...toPixels(x, y), radius, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
      drawLabel(text, ...toPixels(x, y), "#000");
    };
    drawLinks(context, tracePath, details);
    if (moment?.probability) drawProbability(context, toPixels, liveTracks.grid, moment.probability);
    for (const zone of zones) {
      tracePath(zone.x_m.map((x, index) => [x, zone.y_m[index]]));
      context.closePath();
      Object.assign(context, { strokeStyle: getThemeColor("muted"), fillStyle: getThemeColor("muted"), lineWidth: 1.5, textAlign: "left" });
      context.stroke();
      const [left, top] = toPixels(Math.min(...zone.x_m), Math.max(...zone.y_m));
      context.fillText(zone.name, left + 6, top + 15);
    }
    for (const node of nodes) {
      const [x, y] = toPixels(node.x_m, node.y_m);
      const isDead = moment?.dead_nodes.includes(node.name);
      context.fillStyle = getThemeColor(isDead ? "bad" : "text");
      context.fillRect(x - 4, y - 4, 8, 8);
      drawLabel(isDead ? `${node.name} (dead)` : node.name, x, y + (node.y_m > (bounds[1] + bounds[3]) / 2 ? -12 : 13), context.fillStyle);
    }
    for (const { track, x_m, y_m } of moment?.people ?? []) {
      tracePath((liveTracks?.trail ?? []).filter((point) => point[0] === +track).map((point) => point.slice(1)));
      Object.assign(context, { strokeStyle: getPaletteColor(track), lineWidth: 3, lineJoin: "round", lineCap: "round" });
      context.stroke();
      drawMarker(x_m, y_m, 10, getPaletteColor(track), track);
    }
    markers.forEach(([x, y], index) => drawMarker(x, y, 9, "#c7b800", index + 1));
  });
}

/** Draw one line per node pair, styled by its minimum delivery ratio. Above MAX_LINK_LINES pairs, draw only the lossy ones. */
function drawLinks(context, tracePath, { site, links }) {
  const nodeIndices = new Map(site.nodes.map((node, index) => [node.name, index]));
  const ratioByPair = new Map();
  for (const { link, heard_share } of links) {
    const pairKey = [nodeIndices.get(link.sender), nodeIndices.get(link.receiver)].sort().join();
    ratioByPair.set(pairKey, Math.min(ratioByPair.get(pairKey) ?? 1, heard_share));
  }
  for (const [pairKey, deliveryRatio] of ratioByPair) {
    const isLossy = deliveryRatio < MIN_DELIVERY_RATIO;
    const endpoints = pairKey.split(",").map((index) => site.nodes[index]);
    if (endpoints.includes(undefined) || (!isLossy && ratioByPair.size > MAX_LINK_LINES)) continue;
    tracePath(endpoints.map((node) => [node.x_m, node.y_m]));
    context.strokeStyle = getThemeColor(isLossy ? "bad" : "line");
    context.setLineDash(isLossy ? [3, 5] : []);
    context.stroke();
  }
  context.setLineDash([]);
}

function drawProbability(context, toPixels, { x_m, y_m, cell_m, columns, rows }, probability) {
  const bytes = atob(probability.levels);
  if (!bytes) return;
  const image = new ImageData(columns, rows);
  for (let cell = 0; cell < bytes.length; cell++) {
    const pixelIndex = (rows - 1 - Math.floor(cell / columns)) * columns + (cell % columns); // image rows start at the top
    image.data.set([0, 140, 220, 220 * (bytes.charCodeAt(cell) / 255) ** 0.35], 4 * pixelIndex);
  }
  const offscreenCanvas = new OffscreenCanvas(columns, rows);
  offscreenCanvas.getContext("2d").putImageData(image, 0, 0);
  const cellPx = cell_m * toPixels.scale;
  context.drawImage(offscreenCanvas, ...toPixels(x_m - cell_m / 2, y_m + (rows - 0.5) * cell_m), columns * cellPx, rows * cellPx);
}
