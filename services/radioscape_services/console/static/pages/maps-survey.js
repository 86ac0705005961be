// The form that uploads a survey to a site and queues its build.
import { fetchJson } from "../api.js";
import { createCard, createDropZone, createErrorAlert, formatNumber, h, setChildren } from "../components.js";

const RSSI_FORMATS = [["dbm", "dBm"], ["percent", "percent (Windows)"], ["percent-nmcli", "percent-nmcli (NetworkManager)"], ["unsigned-dbm", "unsigned-dbm (no minus signs)"]];
const DECIMAL_SEPARATORS = [["", "detect"], [".", ". (point)"], [",", ", (comma)"]];

const createFormSelect = (name, choices) => h("select", { name }, choices.map(([value, text]) => h("option", { value }, text)));
const createButton = (text, onclick) => h("button", { type: "button", onclick }, text);

/** Return the upload card. `onBuildQueued` receives the site's name. */
export function createSurveyCard(onBuildQueued) {
  let files = [];
  const errorAlert = createErrorAlert();
  const siteInput = h("input", { required: true, maxLength: 64, size: 16, autocomplete: "off", oninput: () => (confirmation.hidden = true) });
  const readerControls = {
    "Positive values": createFormSelect("rssi_format", RSSI_FORMATS),
    "Not heard value": h("input.short", { name: "missing_dbm", type: "number", step: "any" }),
    "Decimal separator": createFormSelect("decimal", DECIMAL_SEPARATORS),
    "Time format": h("input", { name: "time_format", size: 12, placeholder: "detect", autocomplete: "off" }),
    Sheet: h("input", { name: "sheet", size: 12, placeholder: "detect", autocomplete: "off" }),
  };
  const readerOptions = h("div.controls", null, Object.entries(readerControls).map(([label, control]) => h("label", null, `${label} `, control)));
  const fileNames = h("p");
  const confirmationText = h("p", { role: "alert" });
  const statusPanel = h("div", { role: "status" });
  const cancelButton = createButton("Cancel", () => ((confirmation.hidden = true), siteInput.focus()));
  const replaceButton = createButton("Replace it", () => submitSurvey("replace"));
  const appendButton = createButton("Add to it", () => submitSurvey("append"));
  const confirmation = h("div", { hidden: true }, confirmationText, h("div.controls", null, replaceButton, appendButton, cancelButton));
  const siteControls = h("div.controls", null, h("label", null, "Name of the site ", siteInput), h("button.primary", null, "Build"));
  const fieldset = h("fieldset", null, fileNames, readerOptions, siteControls, confirmation);
  const form = h("form", { hidden: true, onsubmit: (event) => (event.preventDefault(), submitSurvey("")) }, fieldset);

  function selectFiles(formData) {
    if (fieldset.disabled) return;
    files = formData.getAll("file");
    setChildren(fileNames, files.map((file) => file.name).join(", "));
    setChildren(statusPanel);
    errorAlert.setError(null);
    form.reset();
    siteInput.value = files[0].name.replace(/\.gz$/, "").replace(/\.[^.]*$/, "").replace(/[^\w.-]/g, "-").slice(0, 64);
    form.hidden = false;
    confirmation.hidden = true;
    siteInput.focus();
    siteInput.select();
  }

  async function submitSurvey(existingSurveyAction) {
    const body = new FormData();
    const site = siteInput.value.trim();
    for (const file of files) body.append("file", file);
    body.append("site", site);
    body.append("existing", existingSurveyAction);
    for (const control of Object.values(readerControls)) body.append(control.name, control.value.trim());
    fieldset.disabled = confirmation.hidden = true;
    errorAlert.setError(null);
    setChildren(statusPanel, h("p.muted", null, "Reading the survey…"));
    try {
      const response = await fetchJson("maps/survey", { body }); // no abort signal, so navigation does not cancel the upload
      fieldset.disabled = false;
      if (response.existing) return requestConfirmation(site, response.existing);
      form.hidden = true;
      const message = `Read ${formatNumber(response.read_count)} scans. The survey of ${site} now has ${formatNumber(response.scan_count)}, unless its build fails.`;
      setChildren(statusPanel, h("p", null, message), response.notices.map((warning) => h("p.notice", null, warning)));
      dropZone.querySelector("button").focus({ preventScroll: true });
      onBuildQueued(site).catch(() => {}); // the page's polling reports the error
    } catch (error) {
      fieldset.disabled = false;
      setChildren(statusPanel);
      errorAlert.setError(error);
      siteInput.focus();
    }
  }

  function requestConfirmation(site, { scan_count, part_count }) {
    setChildren(statusPanel);
    setChildren(confirmationText, `${site} already has a survey of ${formatNumber(scan_count)} scans${part_count > 1 ? `, from ${part_count} additions` : ""}. The new map will not include them if you replace it.`);
    confirmation.hidden = false;
    cancelButton.focus();
  }

  const dropZone = createDropZone("Drop a survey's files here", selectFiles);
  return createCard("Build a map", null, dropZone, form, errorAlert, statusPanel);
}
