// Text and tables for a site's build status, accuracy, suggested survey positions and devices.
import { createBadge, createMetricList, createTable, formatDuration, formatNumber, h } from "../components.js";
import { STALE_AFTER_S } from "./maps-plot.js";

export const formatZoneName = (zone) =>
  [zone?.building && `Building ${zone.building}`, zone?.floor && `Floor ${zone.floor}`, zone?.room].filter(Boolean).join(", ");

export const isBuilding = (build) => /QUEUED|RUNNING/.test(build?.state);

export function createBuildStatus(build, map) {
  if (build?.error) return h("p.error", { role: "alert" }, `The last build failed${map ? ", so the earlier map is in use" : ""}: ${build.error}`);
  if (build?.warnings?.length && build.map.sha256 === map?.sha256) return h("div", null, build.warnings.map((warning) => h("p.notice", null, warning)));
  if (!isBuilding(build)) return null;
  const progressBar = h("progress", { value: build.share_done, "aria-label": "The build's progress" });
  return h("div.build", null, h("span", null, `Building: ${build.stage || "starting"}`), progressBar, h("span.muted", null, "It goes on if you leave this page."));
}

export function createAccuracySummary(map, layout) {
  const { mean_m, median_m, percentile_90_m, zone_hit } = map.accuracy;
  const isFiniteNumber = (value) => Number.isFinite(Number(value));
  const distances = isFiniteNumber(mean_m) ? [["Average", mean_m], ["Half within", median_m], ["9 in 10 within", percentile_90_m]] : [];
  const metrics = distances.map(([name, valueM]) => [name, `${formatNumber(valueM, valueM < 10 ? 2 : 1)} m`]);
  if (layout?.zone_count > 1 && isFiniteNumber(zone_hit)) {
    const zoneType = !layout.zones.length || layout.zones.some((zone) => zone.room) ? "room" : layout.zones.some((zone) => zone.floor) ? "floor" : "building";
    metrics.push([`Right ${zoneType}`, `${formatNumber(100 * zone_hit, 1)}%`]);
  }
  const sourceText = `From ${formatNumber(map.scan_count)} scans of ${formatNumber(map.transmitter_count)} transmitters`;
  if (!metrics.length) return layout && h("p.muted", null, "The survey is too small to tell what error to expect.");
  return [createMetricList(metrics), h("p.muted", null, `${sourceText}, by leaving some out in turn. It allows 2.5 dB for other devices and days.`)];
}

/** Return a table of `rows` without its empty columns. Each of `columns` is [header, getCell(row)]. */
function createCompactTable(columns, rows) {
  const nonEmptyColumns = columns.filter(([, getCell]) => rows.some(getCell));
  return createTable(nonEmptyColumns.map(([header]) => header), rows.map((row) => nonEmptyColumns.map(([, getCell]) => getCell(row) || "–")));
}

export const createSuggestionTable = (suggestions, zones) =>
  createCompactTable(
    [
      ["Order", (suggestion) => String(suggestion.rank)],
      ["Where", (suggestion) => zones.length > 1 && formatZoneName(zones.find((zone) => zone.index === suggestion.zone))],
      ["#x (m)", (suggestion) => formatNumber(suggestion.xy_m[0], 1)],
      ["#y (m)", (suggestion) => formatNumber(suggestion.xy_m[1], 1)],
    ],
    suggestions,
  );

export const createDeviceTable = (fixes) =>
  createCompactTable(
    [
      ["Device", (fix) => fix.device],
      ["Emitter", (fix) => fix.emitter?.technology],
      ["Where", (fix) => (fix.zone_probability == null && fix.x_m == null ? "No known transmitter heard" : formatZoneName(fix.zone))],
      ["#Probability", (fix) => formatZoneName(fix.zone) && fix.zone_probability != null && `${formatNumber(100 * fix.zone_probability)}%`],
      ...[["x", "x_m"], ["y", "y_m"], ["Radius", "radius_m"]].map(([name, field]) => [`#${name} (m)`, (fix) => fix[field] != null && formatNumber(fix[field], 1)]),
      ["#Last fix", (fix) => (fix.age_s < STALE_AFTER_S ? `${formatDuration(fix.age_s)} ago` : createBadge(`${formatDuration(fix.age_s)} ago`, "bad"))],
    ],
    fixes,
  );
