// The occupancy card: one bar chart per channel, all on the same scale.
import { fetchJson, poll } from "../api.js";
import { createBadge, createCard, createEmptyState, createErrorAlert, createSelect, createTable, formatDuration, h, setChildren } from "../components.js";
import { createTechnologyLabel, formatPercent, getTechnologyColor } from "./spectrum-labels.js";

const formatTime = (unixS) => new Date(unixS * 1e3).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

export function createOccupancyCard(sensorSelect, signal) {
  const chartPanel = h("div.spectrum-occupancy");
  const badges = h("span");
  const errorAlert = createErrorAlert();
  const spanSelect = createSelect("Last", () => element.restart());
  const element = createCard("Occupancy", [badges, spanSelect], errorAlert, chartPanel);
  const buildQuery = () => String(new URLSearchParams({ sensor: sensorSelect.value, minutes: spanSelect.value }));

  async function refreshOccupancy() {
    if (!sensorSelect.value) return;
    const query = buildQuery();
    const history = await fetchJson(`spectrum/occupancy?${query}`, { signal });
    if (query !== buildQuery()) return;
    setChildren(badges, history.simulated && createBadge("Simulated", "warn"));
    setChildren(chartPanel, history.rows.length ? createChart(history) : createEmptyState(history.observed_s ? "No bursts were found in this time." : "This sensor has sent nothing dated in this time."));
  }
  element.restart = () => refreshOccupancy().catch((error) => signal.aborted || errorAlert.setError(error));
  spanSelect.setOptions([[30, "30 minutes"], [300, "5 hours"], [1440, "24 hours"]]);
  poll(signal, 3000, refreshOccupancy, errorAlert.setError);
  return element;
}

function createChart({ rows, start_s, step_s, observed_s }) {
  const maxFraction = Math.max(...rows.flatMap((row) => row.shares), 0.001);
  const createBars = (row) =>
    h("div.spectrum-bars", null, row.shares.map((fraction, step) => {
      const bar = h("span", { title: `${formatTime(start_s + step * step_s)}: ${fraction == null ? "not observed" : formatPercent(fraction)}` });
      if (fraction != null) Object.assign(bar.style, { height: `${Math.round((100 * fraction) / maxFraction)}%`, background: getTechnologyColor(row.technology) });
      return bar;
    }));
  return [
    createTable(["Technology", "Channel", `${formatTime(start_s)} to now`, "#Busy"], rows.map((row) => [createTechnologyLabel(row.technology), row.channel, createBars(row), formatPercent(row.share)])),
    h("p.muted", null, `A bar is ${step_s / 60} min, and the tallest is ${formatPercent(maxFraction)}. Of the ${formatDuration(observed_s)} observed, each channel counts the time that it was in view.`),
  ];
}
