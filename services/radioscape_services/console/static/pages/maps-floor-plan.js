// Controls for one floor plan per zone, stored in localStorage and never uploaded. As in `map plot`, only its lines are drawn.
import { createErrorAlert, h } from "../components.js";

const MAX_IMAGE_SIZE_PX = 1600;
const EDGE_LABELS = ["Left", "Bottom", "Right", "Top"];

/** Return the controls. `.selectZone(zoneKey, boundsM)` loads a zone's plan; `.getFloorPlan()` returns { lineMask, extentM } or null. */
export function createFloorPlanControls(onChange) {
  let storageKey, lineMask, dataUrl, defaultExtentM;
  const errorAlert = createErrorAlert();
  const edgeInputs = EDGE_LABELS.map(() => h("input", { type: "number", step: "any", oninput: handleChange }));
  const fileInput = h("input", { type: "file", accept: "image/*", hidden: true, onchange: () => loadFile(fileInput.files[0]) });
  const chooseButton = h("button", { type: "button", onclick: () => fileInput.click() }, "Choose a floor plan");
  const removeButton = h("button", { type: "button", onclick: removeFloorPlan }, "Remove");
  const extentControls = h("div.controls", { hidden: true }, edgeInputs.map((input, index) => h("label", null, `${EDGE_LABELS[index]} (m) `, input)), removeButton);
  const element = h("div.plan", null, h("div.controls", null, chooseButton, fileInput, extentControls), errorAlert);

  const getExtentM = () => edgeInputs.map((input) => input.valueAsNumber);
  const setExtent = (valuesM) => edgeInputs.forEach((input, index) => (input.value = +valuesM[index].toFixed(2)));
  const hasArea = ([left, bottom, right, top]) => Math.abs((right - left) * (top - bottom)) > 0;

  function handleChange() {
    extentControls.hidden = !lineMask;
    errorAlert.setError(lineMask && !hasArea(getExtentM()) ? new Error("Give the four edges of the plan, with some width and height between them.") : null);
    try {
      if (!lineMask) localStorage.removeItem(storageKey);
      else if (hasArea(getExtentM())) localStorage.setItem(storageKey, JSON.stringify({ source: dataUrl, extentM: getExtentM() }));
    } catch {
      errorAlert.setError(new Error("This browser has no room to keep the plan, so it is shown only for now."));
    }
    onChange();
  }

  function removeFloorPlan() {
    lineMask = dataUrl = null;
    handleChange();
    chooseButton.focus();
  }

  async function loadFile(file) {
    const requestedKey = storageKey;
    const image = file && (await loadImage(URL.createObjectURL(file)));
    fileInput.value = "";
    if (!file || requestedKey !== storageKey) return;
    if (!image) return errorAlert.setError(new Error(`${file.name}: it is not an image such as PNG or JPEG, or it is damaged`));
    if (!lineMask) setExtent(defaultExtentM ?? [0, 0, 10, 10]);
    lineMask = extractLineMask(image);
    dataUrl = lineMask.toDataURL();
    handleChange();
  }

  element.getFloorPlan = () => (lineMask && hasArea(getExtentM()) ? { lineMask, extentM: getExtentM() } : null);
  element.selectZone = async (zoneKey, boundsM) => {
    const requestedKey = `plan ${zoneKey}`;
    defaultExtentM = boundsM;
    if (storageKey === requestedKey) return;
    storageKey = requestedKey;
    lineMask = dataUrl = null;
    extentControls.hidden = true;
    errorAlert.setError(null);
    const storedPlan = JSON.parse(localStorage.getItem(storageKey));
    const image = storedPlan && (await loadImage(storedPlan.source));
    if (!image || storageKey !== requestedKey) return;
    lineMask = image;
    dataUrl = storedPlan.source;
    setExtent(storedPlan.extentM);
    handleChange();
  };
  return element;
}

const loadImage = (src) =>
  new Promise((resolve) => {
    const image = h("img", { onload: () => resolve(image.width ? image : null), onerror: () => resolve(null), src });
  }).finally(() => URL.revokeObjectURL(src));

/** Return a canvas whose alpha is each pixel's distance from the median luminance, so light lines on a dark background also work. */
function extractLineMask(image) {
  const scale = Math.min(1, MAX_IMAGE_SIZE_PX / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((size) => Math.ceil(size * scale));
  const context = h("canvas", { width, height }).getContext("2d");
  context.fillStyle = "#fff";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);
  const luminance = new Uint8Array(width * height).map((_, index) => 0.3 * data[4 * index] + 0.59 * data[4 * index + 1] + 0.11 * data[4 * index + 2]);
  const sorted = luminance.slice().sort();
  const background = sorted[sorted.length >> 1];
  const contrast = Math.max(background - sorted[0], sorted.at(-1) - background, 1);
  const mask = new ImageData(width, height);
  luminance.forEach((value, index) => (mask.data[4 * index + 3] = (255 * Math.abs(value - background)) / contrast));
  context.putImageData(mask, 0, 0);
  return context.canvas;
}
