// The Receivers page: the fleet's energy use, its order timeline, and manual overrides.
import { fetchJson, poll } from "../api.js";
import {
  computeTicks, createBadge, createCanvas, createCard, createEmptyState, createErrorAlert, createFreshnessBadges, createMetricList,
  createSelect, createSwatch, createTable, formatNumber, getPaletteColor, getThemeColor, h, setChildren,
} from "../components.js";

const MAX_TIMELINE_ROWS = 40;
const ROW_HEIGHT_PX = 24;
const IDLE_COLOR = "#8a939e";
const HEALTH_BADGES = { OK: ["Answering", "good"], FAILED: ["Failed", "bad"], UNACKNOWLEDGED: ["Not acknowledging", "bad"], SILENT: ["No agent", "warn"] };

export default function mountReceiversPage(main, signal) {
  const badges = h("span.controls");
  const energyPanel = h("div");
  const fleetPanel = h("div");
  const legend = h("div.controls");
  const scheduleAlert = createErrorAlert();
  const overrideAlert = createErrorAlert();
  const timeline = createCanvas("Timeline of which receiver was awake for which signal. The table below has the present state.");
  const spanSelect = createSelect("Last");
  const receiverSelect = createSelect("Receiver");
  const durationSelect = createSelect("for");
  spanSelect.setOptions([[120, "2 minutes"], [900, "15 minutes"], [7200, "2 hours"]]);
  durationSelect.setOptions([[60, "a minute"], [3600, "an hour"], [0, "until released"]]);
  const sendOverride = (awake) => {
    const body = { receiver: receiverSelect.value, awake, duration_s: (awake !== null && +durationSelect.value) || null };
    return fetchJson("receivers/override", { body }).then(() => overrideAlert.setError(null), overrideAlert.setError);
  };
  const overrideButtons = [["Hold awake", true], ["Hold on standby", false], ["Release", null]].map(([text, awake]) => h("button", { onclick: () => sendOverride(awake) }, text));
  const controls = h("div.controls", null, receiverSelect, durationSelect, overrideButtons);
  const detailCards = h("div.stack", { hidden: true },
    createCard("Timeline", spanSelect, timeline, legend),
    createCard("Receivers", null, fleetPanel),
    createCard("Override", null, controls, overrideAlert),
  );
  main.append(createCard("Energy", badges, scheduleAlert, energyPanel), detailCards);

  const signalNames = []; // in order of first appearance, which gives each signal a stable color
  function getSignalColor(name) {
    if (!name) return IDLE_COLOR;
    if (!signalNames.includes(name)) signalNames.push(name);
    return getPaletteColor(signalNames.indexOf(name));
  }

  async function refreshSchedule() {
    const schedule = await fetchJson("receivers/schedule", { signal }).catch((error) => (error.status === 400 || error.status === 409 ? { receivers: [] } : Promise.reject(error)));
    detailCards.hidden = !schedule.receivers.length;
    if (detailCards.hidden) return setChildren(energyPanel, createEmptyState("No fleet is set. Set one, and run an agent for each receiver.", "radioscape schedule fleet FLEET.toml"));
    const { ledger, receivers } = schedule;
    const isPerceptionStale = !(schedule.perception_age_s < 5);
    setChildren(badges, createFreshnessBadges(schedule.stale ? Math.max(schedule.age_s, 5) : 0, ledger.simulated), isPerceptionStale && createBadge("Perception is silent", "warn"));
    setChildren(energyPanel, createMetricList([
      ["Saved", `${formatNumber(100 * ledger.saving, 1)}%`],
      ["Energy saved", `${formatNumber((ledger.always_on_joules - ledger.joules) / 3600, 2)} Wh`],
      ["Power now", `${formatNumber(ledger.power_w)} of ${formatNumber(ledger.always_on_w)} W`],
      ["Awake", `${receivers.filter((receiver) => receiver.order?.awake).length} of ${receivers.length}`],
      ["Signal time missed", ledger.signal_s ? `${formatNumber((100 * ledger.missed_s) / ledger.signal_s, 1)}%` : "–"],
    ]));
    receiverSelect.setOptions(receivers.map((receiver) => receiver.name));
    const visibleSignals = drawTimeline(timeline, schedule, +spanSelect.value, getSignalColor);
    setChildren(legend, [...visibleSignals].sort().map((name) => h("span.muted", null, createSwatch(getSignalColor(name)), name || "awake, no signal")));
    setChildren(fleetPanel, createTable(["Receiver", "State", "Signal", "Why", "Agent"], receivers.map((receiver) => createReceiverRow(receiver, getSignalColor))));
  }
  poll(signal, 500, refreshSchedule, scheduleAlert.setError);
}

function createReceiverRow({ name, order, health, problem: errorMessage }, getSignalColor) {
  const [healthText, variant] = HEALTH_BADGES[health.replace("RECEIVER_HEALTH_", "")] ?? ["Unknown"];
  const signalName = order?.signal?.name;
  return [
    name,
    order?.awake ? createBadge("Awake", "good") : createBadge("Standby"),
    signalName ? h("span", null, createSwatch(getSignalColor(signalName)), signalName) : "–",
    order?.reason,
    createBadge(errorMessage || healthText, variant),
  ];
}

/** Draw each receiver's orders of the last `spanS` seconds, and return the set of signal names drawn. */
function drawTimeline(canvas, { receivers, history, ledger }, spanS, getSignalColor) {
  const names = receivers.slice(0, MAX_TIMELINE_ROWS).map((receiver) => receiver.name);
  const [context, width] = canvas.beginFrame(names.length * ROW_HEIGHT_PX + 24);
  const left = Math.min(Math.max(...names.map((name) => context.measureText(name).width)), width / 4) + 10;
  const nowS = Date.parse(ledger.end_time) / 1e3; // the server's clock, which also timestamps the orders
  const timeToX = (timeS) => left + (width - left) * Math.min(Math.max(1 + (timeS - nowS) / spanS, 0), 1);
  const visibleSignals = new Set();
  context.textBaseline = "middle";
  names.forEach((name, rowIndex) => {
    const top = rowIndex * ROW_HEIGHT_PX;
    context.fillStyle = getThemeColor("text");
    context.fillText(name, 0, top + ROW_HEIGHT_PX / 2, left - 10);
    context.fillStyle = getThemeColor("page");
    context.fillRect(left, top + 2, width - left, ROW_HEIGHT_PX - 4);
    const orders = history.filter((order) => order[1] === name);
    orders.forEach(([startS, , isAwake, signalName], orderIndex) => {
      const startX = timeToX(startS);
      const endX = timeToX(orders[orderIndex + 1]?.[0] ?? nowS);
      if (!isAwake || endX <= startX) return;
      visibleSignals.add(signalName);
      context.fillStyle = getSignalColor(signalName);
      context.fillRect(startX, top + 2, endX - startX, ROW_HEIGHT_PX - 4);
      context.fillStyle = "#000";
      if (context.measureText(signalName).width + 12 < endX - startX) context.fillText(signalName, startX + 6, top + ROW_HEIGHT_PX / 2);
    });
  });
  context.fillStyle = getThemeColor("muted");
  const unitS = spanS > 120 ? 60 : 1;
  for (const age of computeTicks(0, spanS / unitS, width / 130)) {
    context.textAlign = age ? (age * unitS === spanS ? "left" : "center") : "right";
    context.fillText(age ? `−${age} ${unitS > 1 ? "min" : "s"}` : "now", timeToX(nowS - age * unitS), names.length * ROW_HEIGHT_PX + 14);
  }
  return visibleSignals;
}
