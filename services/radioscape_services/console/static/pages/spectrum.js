// The Spectrum page: the live waterfall, channel occupancy, and classification of uploaded recordings.
import { fetchJson, poll } from "../api.js";
import { createCard, createEmptyState, createErrorAlert, createSelect, h } from "../components.js";
import { createOccupancyCard } from "./spectrum-occupancy.js";
import { createRecordingCard } from "./spectrum-recording.js";
import { createWaterfallCard } from "./spectrum-waterfall.js";

const STYLESHEET = h("link", { rel: "stylesheet", href: "static/pages/spectrum.css" });

export default function mountSpectrumPage(main, signal) {
  if (!STYLESHEET.isConnected) document.head.append(STYLESHEET);
  const sensorSelect = createSelect("Sensor", () => {
    waterfallCard.restart();
    occupancyCard.restart();
  });
  const waterfallCard = createWaterfallCard(sensorSelect, signal);
  const occupancyCard = createOccupancyCard(sensorSelect, signal);
  const placeholderCard = createCard("Waterfall", null, createEmptyState("No sensor is sending. Stream a recording or a radio to see it here.", "radioscape stream capture.sigmf-meta"));
  const errorAlert = createErrorAlert();
  placeholderCard.hidden = waterfallCard.hidden = occupancyCard.hidden = true;
  main.append(errorAlert, placeholderCard, waterfallCard, h("div.spectrum-pair", null, occupancyCard, createRecordingCard(signal)));

  async function refreshSensors() {
    const { sensors } = await fetchJson("spectrum/sensors", { signal });
    const names = sensors.map((sensor) => sensor.source.sensor);
    const isInitialSelection = !sensorSelect.value;
    placeholderCard.hidden = names.length > 0;
    waterfallCard.hidden = occupancyCard.hidden = !names.length;
    sensorSelect.setOptions(names);
    if (isInitialSelection && names.length) {
      sensorSelect.value = (sensors.find((sensor) => sensor.silent_s < 5) ?? sensors[0]).source.sensor;
      occupancyCard.restart();
    }
    waterfallCard.setSensorStatus(sensors.find((sensor) => sensor.source.sensor === sensorSelect.value));
  }
  poll(signal, 1000, refreshSensors, errorAlert.setError);
}
