// Shared UI components, formatters and colors. Strings are inserted only as text nodes, never as HTML.

/** The Okabe-Ito palette, which is distinguishable with all common color vision deficiencies. */
const PALETTE = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#0072b2", "#c7b800"];
const VIRIDIS_STOPS = [[68, 1, 84], [72, 40, 120], [62, 74, 137], [49, 104, 142], [38, 130, 142], [31, 158, 137], [53, 183, 121], [109, 205, 89], [180, 222, 44], [253, 231, 37]];

/** 256 [red, green, blue] triples of the viridis colormap, from dark to bright. */
export const COLORMAP = Array.from({ length: 256 }, (_, index) => {
  const position = (index / 256) * (VIRIDIS_STOPS.length - 1);
  const stopIndex = Math.floor(position);
  return VIRIDIS_STOPS[stopIndex].map((low, channel) => Math.round(low + (VIRIDIS_STOPS[stopIndex + 1][channel] - low) * (position % 1)));
});

export const getPaletteColor = (index) => PALETTE[index % PALETTE.length];
export const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export const formatNumber = (value, decimals = 0) =>
  value == null ? "–" : Number(value).toLocaleString("en", { signDisplay: "negative", minimumFractionDigits: decimals, maximumFractionDigits: decimals });

export const formatDuration = (seconds) =>
  seconds < 120 ? `${formatNumber(seconds)} s` : seconds < 7200 ? `${formatNumber(seconds / 60)} min` : `${formatNumber(seconds / 3600)} h`;

/**
 * Create an element in hyperscript notation: `h("button.primary", { onclick }, "Go")`.
 * Keys of `properties` that contain a dash, and `role`, are set as attributes.
 */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (key.includes("-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

/** Replace the children of `parent` only if the markup differs, which preserves focus and text selection. */
export function setChildren(parent, ...children) {
  const container = h("div", null, ...children);
  if (container.innerHTML === parent.innerHTML) return;
  const scrollStates = [...parent.querySelectorAll(".scrolls")].map((element) => [element.scrollLeft, element.scrollTop, element === document.activeElement]);
  parent.replaceChildren(...container.childNodes);
  parent.querySelectorAll(".scrolls").forEach((element, index) => {
    const [left = 0, top = 0, hadFocus] = scrollStates[index] ?? [];
    element.scrollTo(left, top);
    if (hadFocus) element.focus({ preventScroll: true });
  });
}

export const createCard = (title, headerItems, ...body) => h("section.card", null, h("header", null, h("h2", null, title), headerItems), ...body);
export const createBadge = (text, variant) => h(`span.badge${variant ? `.${variant}` : ""}`, null, text);
export const createEmptyState = (text, command) => h("div.empty", null, h("p", null, text), command && h("code", null, command));
export const createMetricList = (metrics) =>
  h("dl.figures", null, metrics.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));

export function createSwatch(color) {
  const element = h("span.swatch");
  element.style.background = color;
  return element;
}

/** Return the badges that mark data of age `ageS` as simulated, and as live or stale. */
export const createFreshnessBadges = (ageS, isSimulated, staleAfterS = 5) => [
  isSimulated && createBadge("Simulated", "warn"),
  ageS < staleAfterS ? createBadge("Live", "good") : createBadge(Number.isFinite(ageS) ? `Stale for ${formatDuration(ageS)}` : "No data yet", "bad"),
];

/** Return an alert element. `.setError(error)` displays the error's message, and `.setError(null)` clears it. */
export function createErrorAlert() {
  const element = h("p.error", { role: "alert" });
  element.setError = (error) => setChildren(element, error?.message);
  return element;
}

/** Return a scrollable table. A header that starts with # marks a numeric column. */
export function createTable(headers, rows) {
  const getClassSuffix = (index) => (headers[index].startsWith("#") ? ".number" : "");
  const headerRow = h("tr", null, headers.map((text, index) => h(`th${getClassSuffix(index)}`, { scope: "col" }, text.replace(/^#/, ""))));
  const bodyRows = rows.map((row) => h("tr", null, row.map((cell, index) => h(`td${getClassSuffix(index)}`, null, cell))));
  return h("div.scrolls", { tabIndex: 0 }, h("table", null, h("thead", null, headerRow), h("tbody", null, bodyRows)));
}

/**
 * Return a labeled select with `.value` and `.setOptions(options)`. An option is a string or [value, text].
 * The selected value is preserved if the new options include it.
 */
export function createSelect(label, onchange) {
  const select = h("select", { onchange });
  const element = h("label", { hidden: true }, `${label} `, select);
  Object.defineProperty(element, "value", { get: () => select.value, set: (value) => (select.value = value) });
  element.setOptions = (options) => {
    const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    const previousValue = select.value;
    setChildren(select, entries.map(([value, text]) => h("option", { value }, text)));
    if (entries.some(([value]) => String(value) === previousValue)) select.value = previousValue;
    element.hidden = !entries.length;
    if (select.value !== previousValue) onchange?.();
  };
  return element;
}

/** Return a drop zone with a file picker. `onFiles` receives FormData with one `file` field per file. */
export function createDropZone(text, onFiles) {
  const submitFiles = (files) => {
    const formData = new FormData();
    for (const file of files) formData.append("file", file);
    if (files.length) onFiles(formData);
    input.value = "";
  };
  const input = h("input", { type: "file", multiple: true, hidden: true, onchange: () => submitFiles(input.files) });
  const handleDrag = (event) => {
    event.preventDefault();
    dropZone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") submitFiles(event.dataTransfer.files);
  };
  const dropZone = h("div.drop", { ondragover: handleDrag, ondragleave: handleDrag, ondrop: handleDrag }, text, input);
  dropZone.append(h("button", { type: "button", onclick: () => input.click() }, "Choose files"));
  return dropZone;
}

/** Return a full-width canvas at device resolution. `.beginFrame(height)` clears it and returns [context, width]. */
export function createCanvas(label) {
  const canvas = h("canvas", { role: "img", "aria-label": label });
  canvas.style.cssText = "display: block; width: 100%";
  canvas.beginFrame = (height) => {
    const width = canvas.clientWidth;
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    return [context, width];
  };
  return canvas;
}

/** Return approximately `count` round tick values between `low` and `high`. */
export function computeTicks(low, high, count) {
  const minStep = (high - low) / Math.max(count, 1) || 1;
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(minStep))).find((candidate) => candidate >= minStep);
  const firstIndex = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - firstIndex + 1 }, (_, index) => +((firstIndex + index) * step).toPrecision(12));
}
