// The card that classifies an uploaded recording and downloads its annotations.
import { fetchJson } from "../api.js";
import { createBadge, createCard, createDropZone, createErrorAlert, createTable, formatNumber, h, setChildren } from "../components.js";
import { createTechnologyLabel, formatPercent } from "./spectrum-labels.js";

const MAX_CHANNEL_ROWS = 6; // per technology; one Bluetooth link alone hops over 79 channels

export function createRecordingCard(signal) {
  const resultPanel = h("div.stack", { "aria-live": "polite" });
  const errorAlert = createErrorAlert();
  const createField = (label, name, properties) => h("label", null, label, h("input", { name, ...properties }));
  const numberProperties = { type: "number", step: "any", min: 0 };
  const retryButton = h("button", { disabled: true }, "Classify again");
  const settingsForm = h("form.spectrum-raw", { onsubmit: (event) => (event.preventDefault(), classifyFiles(files)) },
    createField("Type", "datatype", { placeholder: "cf32, sc16, hackrf…", autocapitalize: "off" }),
    createField("Rate, MS/s", "rate_mhz", numberProperties),
    createField("Centre, MHz", "center_mhz", numberProperties),
    createField("Variable", "variable", { placeholder: "of .mat or .npz", autocapitalize: "off" }),
    createField("Swap I and Q", "swap_iq", { type: "checkbox", value: "true" }),
    retryButton,
  );
  const settingsPanel = h("details", null, h("summary", null, "Settings for raw samples"), settingsForm);
  let files = [];
  let requestController = new AbortController();

  async function classifyFiles(selectedFiles) {
    requestController.abort();
    requestController = new AbortController();
    const requestSignal = AbortSignal.any([signal, requestController.signal]);
    // `swap_iq` and `variable` are specific to one recording, so a new recording resets them.
    if (selectedFiles !== files && files.length) {
      settingsForm.elements.swap_iq.checked = false;
      settingsForm.elements.variable.value = "";
    }
    files = selectedFiles;
    const body = new FormData(settingsForm);
    for (const file of files) body.append("file", file);
    retryButton.disabled = false;
    errorAlert.setError(null);
    resultPanel.replaceChildren(h("progress", { "aria-label": "Classifying" }));
    try {
      resultPanel.replaceChildren(...createReport(await fetchJson("spectrum/classify", { body, signal: requestSignal })));
    } catch (error) {
      if (requestSignal.aborted) return;
      setChildren(resultPanel);
      errorAlert.setError(error);
      settingsPanel.open ||= /--(datatype|rate|variable)/.test(error.message);
    }
  }
  const dropZone = createDropZone("Drop a SigMF pair or archive, a WAV, NumPy or MATLAB file, or raw samples.", (formData) => classifyFiles(formData.getAll("file")));
  return createCard("Classify a recording", null, h("div.stack", null, dropZone, settingsPanel, errorAlert, resultPanel));
}

function createReport(result) {
  const durationText = result.duration_s < 1 ? `${+(result.duration_s * 1e3).toPrecision(4)} ms` : `${+result.duration_s.toPrecision(6)} s`;
  const summaryText = result.is_covered ? `On the air: ${result.labels.join(", ") || "nothing found"}` : "Not classified: no model covers it";
  const headers = ["Technology", "#Channel", "#Busy", "#Bursts", "#MHz", "#Width", "#dBFS", "#SNR, dB"];
  const warnings = [...result.notices, result.channels.some((row) => row.offset) && "Frequencies are offsets from an unknown centre; give it to see channels."];
  return [
    h("div.controls.spectrum-name", null, h("strong", null, result.name), h("span.muted", null, `${durationText} at ${result.sample_rate_hz / 1e6} MS/s`), result.simulated && createBadge("Simulated", "warn")),
    h("div", null, summaryText),
    result.totals.length > 0 && createTable(headers, result.totals.flatMap((total) => createTechnologyRows(total, result.channels))),
    ...warnings.filter(Boolean).map((text) => h("div.muted.spectrum-name", null, text)),
    result.annotations && h("div", null, h("button.primary", { type: "button", onclick: () => downloadFile(result.annotations) }, "Download annotations")),
  ].filter(Boolean);
}

function createTechnologyRows(total, channels) {
  const channelRows = channels.filter((row) => row.technology === total.technology);
  const formatMhz = (frequencyHz) => (frequencyHz == null ? "" : (frequencyHz / 1e6).toFixed(1));
  const createCells = (row, channelName) => [
    createTechnologyLabel(row.technology),
    channelName,
    formatPercent(row.share),
    formatNumber(row.bursts),
    formatMhz(row.center_hz),
    formatMhz(row.bandwidth_hz),
    formatNumber(row.power_dbfs, 1),
    formatNumber(row.snr_db, 1),
  ];
  return channelRows.length > MAX_CHANNEL_ROWS ? [createCells(total, `${channelRows.length} in all`)] : channelRows.map((row) => createCells(row, row.channel_name ?? "–"));
}

function downloadFile({ name, text }) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
