// The waterfall card: a detail view of the last milliseconds and an overview of the last seconds.
import { fetchResponse, poll } from "../api.js";
import { COLORMAP, createBadge, createCard, createEmptyState, createErrorAlert, createFreshnessBadges, createSelect, formatNumber, h, setChildren } from "../components.js";
import { createTechnologyLabel } from "./spectrum-labels.js";
import { createWaterfallPlot } from "./spectrum-plot.js";

const FRAME_INTERVAL_MS = 40; // sustains 20 frames per second although some polls are late or return no new data
const SLOW_FRAME_INTERVAL_MS = 1000;
const NEWLINE_BYTE = 10;

/** Fetch the view `viewName` of `sensor`, or null if there is none newer than the version `after`. */
async function fetchView(viewName, sensor, after, signal) {
  const response = await fetchResponse(`spectrum/${viewName}?${new URLSearchParams({ sensor, after })}`, { signal });
  if (response.status === 204) return null;
  const bytes = new Uint8Array(await response.arrayBuffer());
  const headerLength = bytes.indexOf(NEWLINE_BYTE);
  return { ...JSON.parse(new TextDecoder().decode(bytes.subarray(0, headerLength))), pixels: bytes.subarray(headerLength + 1) };
}

export function createWaterfallCard(sensorSelect, signal) {
  const detailPlot = createWaterfallPlot("Spectrogram of the last milliseconds, with a box around each burst", "ms", 1e3);
  const overviewPlot = createWaterfallPlot("Peak power by frequency over the last seconds", "s", 1);
  const badges = h("span.controls");
  const legend = h("div.spectrum-legend");
  const placeholderPanel = h("div");
  const detailTitle = h("figcaption");
  const overviewTitle = h("figcaption");
  const errorAlert = createErrorAlert();
  const plots = h("div.spectrum-plots", { hidden: true }, h("figure", null, detailTitle, detailPlot), h("figure", null, overviewTitle, overviewPlot));
  const intervalSelect = createSelect("Renew");
  const pauseButton = h("button", { type: "button", onclick: () => setPaused(!isPaused) }, "Pause");
  const element = createCard("Waterfall", [badges, sensorSelect, intervalSelect, pauseButton], errorAlert, placeholderPanel, plots, legend);
  const detectedTechnologies = new Set();
  let isPaused = false;
  let sensor = null;
  let lastFrameMs = 0;
  intervalSelect.setOptions([[0, "Continuously"], [SLOW_FRAME_INTERVAL_MS, "Once a second"]]);
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) intervalSelect.value = SLOW_FRAME_INTERVAL_MS;

  function setPaused(value) {
    isPaused = value;
    pauseButton.textContent = isPaused ? "Resume" : "Pause";
    element.setSensorStatus(sensor);
  }

  function renderLegend({ levels: powerRange, full_scale_level, tunings, band_hz }) {
    const colorBar = h("span.spectrum-ramp");
    colorBar.style.background = `linear-gradient(to right, ${COLORMAP.filter((_, index) => index % 51 === 0).map((rgb) => `rgb(${rgb})`)})`;
    const [low, high] = powerRange.map((power) => String(power - full_scale_level).replace("-", "−"));
    const tuningText = tunings > 1 ? `${tunings} tunings over ${formatNumber((band_hz[1] - band_hz[0]) / 1e6)} MHz` : sensor?.center_hz ? `at ${+(sensor.center_hz / 1e6).toFixed(3)} MHz` : "centre unknown";
    const patternEntries = [["gap", "gap"], ["unseen", "not seen"]].map(([className, text]) => h("span", null, h(`span.swatch.spectrum-${className}`), text));
    const sensorSummary = h("span.muted", null, sensor && `${sensor.source.sample_rate_hz / 1e6} MS/s, ${tuningText}`);
    setChildren(legend, [...detectedTechnologies].sort().map(createTechnologyLabel), patternEntries, h("span", null, low, colorBar, `${high} dBFS`), sensorSummary);
  }

  const createRefreshCallback = (viewName, canvas, onView) => async () => {
    const requestedSensor = sensorSelect.value;
    // A paused page still polls the overview, which keeps the server's subscription open.
    if (!requestedSensor || (canvas === detailPlot && (isPaused || performance.now() - lastFrameMs < intervalSelect.value))) return;
    const view = await fetchView(viewName, requestedSensor, canvas.view?.version ?? "", signal);
    if (!view || isPaused || requestedSensor !== sensorSelect.value) return;
    plots.hidden = false;
    placeholderPanel.hidden = true;
    onView(view);
    canvas.draw(view);
  };
  poll(signal, FRAME_INTERVAL_MS, createRefreshCallback("detail", detailPlot, (view) => {
    lastFrameMs = performance.now();
    for (const [technology] of view.bursts) detectedTechnologies.add(technology);
    setChildren(detailTitle, `The last ${formatNumber(view.span_s * 1e3)} ms`);
  }), errorAlert.setError);
  poll(signal, 250, createRefreshCallback("overview", overviewPlot, (view) => {
    setChildren(overviewTitle, `Peaks of the last ${formatNumber(view.span_s)} s`);
    renderLegend(view);
  }));

  element.setSensorStatus = (sensorStatus) => {
    sensor = sensorStatus;
    if (!sensor) return;
    const [simulatedBadge, freshnessBadge] = createFreshnessBadges(sensor.silent_s, sensor.source.simulated);
    setChildren(badges, simulatedBadge, isPaused ? createBadge("Paused") : freshnessBadge);
    const command = `radioscape stream capture.sigmf-meta --sensor ${sensor.source.sensor}`;
    setChildren(placeholderPanel, sensor.silent_s < 5 ? createEmptyState("Waiting for the first picture…") : createEmptyState("This sensor has stopped sending, and pictures are not stored.", command));
  };
  element.restart = () => {
    detailPlot.view = overviewPlot.view = null;
    plots.hidden = true;
    placeholderPanel.hidden = false;
    detectedTechnologies.clear();
    setChildren(legend);
    setChildren(badges);
    sensor = null;
    setChildren(placeholderPanel, createEmptyState("Waiting for the first picture…"));
    setPaused(false);
  };
  return element;
}
