// The System page: services, sensors, backlogs and models.
import { fetchJson, poll } from "../api.js";
import { createBadge, createCard, createEmptyState, createErrorAlert, createFreshnessBadges, createTable, formatDuration, formatNumber, h, setChildren } from "../components.js";

export default function mountSystemPage(main, signal) {
  const [servicePanel, sensorPanel, queuePanel, modelPanel] = Array.from({ length: 4 }, () => h("div"));
  const statusAlert = createErrorAlert();
  const modelAlert = createErrorAlert();
  main.append(
    createCard("Services", null, statusAlert, servicePanel),
    createCard("Sensors", null, sensorPanel),
    createCard("Backlogs", null, queuePanel),
    createCard("Models", null, modelAlert, modelPanel),
  );

  async function refreshStatus() {
    const status = await fetchJson("system/status", { signal });
    setChildren(servicePanel, createTable(["Replica", "State", "Services", "Version"], status.replicas.map(createReplicaRow)));
    const rows = [...status.sensors.map(createRadioRow), ...status.tracked_sites.map(createNetworkRow)];
    setChildren(sensorPanel, rows.length ? createTable(["Name", "State", "Kind", "Source"], rows) : createEmptyState("No sensor has sent anything yet.", "radioscape stream RECORDING"));
    setChildren(queuePanel, createTable(["Queue", "#Unread", "#In hand", "#MB", "#Oldest", "#Shed", "#Set aside"], status.queues.map(createQueueRow)));
  }

  async function refreshModels() {
    const { models, activations } = await fetchJson("system/models", { signal });
    const formatActiveBands = (model) => activations.filter((activation) => activation.version === model.version).map(formatBand).join(", ");
    const rows = models.map((model) => [model.version, model.classes.join(", "), formatActiveBands(model) || "–", formatNumber(model.size_bytes / 1e6, 1)]);
    setChildren(modelPanel, createTable(["Version", "Classes", "Active in", "#MB"], rows));
  }

  poll(signal, 1000, refreshStatus, statusAlert.setError);
  poll(signal, 5000, refreshModels, modelAlert.setError);
}

const createStateCell = (ageS, isSimulated) => h("span.controls.tight", null, createFreshnessBadges(ageS, isSimulated));
const formatBand = ({ band }) => (band?.high_hz ? `${formatNumber(band.low_hz / 1e6)} to ${formatNumber(band.high_hz / 1e6)} MHz` : "all other bands");
const createReplicaRow = (replica) => [replica.name, replica.problem ? createBadge(replica.problem, "bad") : createBadge("Serving", "good"), replica.services.join(", "), replica.version];
const createNetworkRow = (activity) => [activity.site, createStateCell(activity.silent_s ?? Infinity, activity.simulated), "Sensor network", `${formatNumber(activity.frame_count)} frames`];

const createQueueRow = (queue) => [
  queue.name,
  formatNumber(queue.unread),
  formatNumber(queue.pending),
  formatNumber(queue.size_bytes / 1e6, 1),
  formatDuration(queue.oldest_s),
  formatNumber(queue.shed),
  formatNumber(queue.dead_letters),
];

function createRadioRow({ source, silent_s, center_hz }) {
  const tuningText = center_hz ? ` at ${formatNumber(center_hz / 1e6, 1)} MHz` : "";
  return [source.sensor, createStateCell(silent_s, source.simulated), source.live ? "Radio" : "Recording", `${source.sample_rate_hz / 1e6} MS/s${tuningText}`];
}
