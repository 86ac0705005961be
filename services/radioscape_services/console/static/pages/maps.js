// The Radio map page: fetches and renders the selected site, floor and view.
import { fetchJson, poll } from "../api.js";
import { createBadge, createCard, createEmptyState, createErrorAlert, createFreshnessBadges, createSelect, h, setChildren } from "../components.js";
import { createFloorPlanControls } from "./maps-floor-plan.js";
import { STALE_AFTER_S, createMapPlot } from "./maps-plot.js";
import { createAccuracySummary, createBuildStatus, createDeviceTable, createSuggestionTable, formatZoneName, isBuilding } from "./maps-summary.js";
import { createSurveyCard } from "./maps-survey.js";

document.head.append(h("link", { rel: "stylesheet", href: "static/pages/maps.css" }));

const VIEWS = [["strongest", "Strongest level"], ["level", "One transmitter"], ["uncertainty", "Uncertainty"]];

export default function mountMapsPage(main, signal) {
  const fetchEndpoint = (path, query) => fetchJson(`maps/${path}?${new URLSearchParams(query)}`, { signal });
  let sites;
  let layout, heatMap, liveFixes; // cached responses; `key` identifies the request of each
  const [siteSelect, floorSelect, viewSelect, transmitterSelect] = ["Site", "Floor", "Show", "Transmitter"].map((label) => createSelect(label, () => sites && render()));
  const mapBadges = h("div.controls");
  const liveBadges = h("div.controls");
  const buildPanel = h("div");
  const placeholderPanel = h("div");
  const accuracyPanel = h("div");
  const suggestionPanel = h("div");
  const devicePanel = h("div");
  const sitesAlert = createErrorAlert();
  const mapAlert = createErrorAlert();
  const fixesAlert = createErrorAlert();
  const plot = createMapPlot();
  const floorPlanControls = createFloorPlanControls(() => render());
  const plotPanel = h("div", null, plot, floorPlanControls);
  const accuracyCard = createCard("Expected error", null, accuracyPanel);
  const suggestionCard = createCard("Measure next", null, suggestionPanel);
  const deviceCard = createCard("Devices", liveBadges, fixesAlert, devicePanel);
  const surveyCard = createSurveyCard(async (name) => {
    await fetchSites();
    siteSelect.value = name;
    render();
  });
  viewSelect.setOptions(VIEWS);
  viewSelect.hidden = plotPanel.hidden = accuracyCard.hidden = suggestionCard.hidden = deviceCard.hidden = true;
  const controls = h("div.controls", null, siteSelect, floorSelect, viewSelect, transmitterSelect);
  const mapCard = createCard("Radio map", mapBadges, controls, sitesAlert, buildPanel, mapAlert, placeholderPanel, plotPanel);
  main.append(h("div.columns.maps", null, h("div.stack", null, mapCard, deviceCard), h("div.stack", null, accuracyCard, suggestionCard, surveyCard)));

  const getSelectedSite = () => sites?.find((site) => site.name === siteSelect.value);
  const getMapKey = () => getSelectedSite()?.map && `${siteSelect.value} ${getSelectedSite().map.sha256}`;
  const getSelectedZone = () => (layout && layout.key === getMapKey() ? layout.zones.find((zone) => String(zone.index) === floorSelect.value) : undefined);
  const getHeatMapKey = () => JSON.stringify([getMapKey(), floorSelect.value, viewSelect.value, transmitterSelect.value]);

  async function fetchSites() {
    ({ sites } = await fetchEndpoint("sites"));
    siteSelect.setOptions(sites.map((site) => site.name));
    render();
  }

  async function fetchMap() {
    if (!getMapKey()) return;
    const mapQuery = { site: siteSelect.value, version: getSelectedSite().map.version };
    if (layout?.key !== getMapKey()) {
      layout = { key: getMapKey(), ...(await fetchEndpoint("layout", mapQuery)) };
      floorSelect.setOptions(layout.zones.map((zone) => [zone.index, formatZoneName(zone)]));
      render();
    } else if (getSelectedZone() && heatMap?.key !== getHeatMapKey()) {
      const viewQuery = { zone: floorSelect.value, view: viewSelect.value, transmitter: transmitterSelect.value };
      const requestedKey = getHeatMapKey();
      const response = await fetchEndpoint("heat", { ...mapQuery, ...viewQuery });
      if (requestedKey !== getHeatMapKey()) return;
      transmitterSelect.setOptions(response.transmitters);
      transmitterSelect.value = response.transmitter;
      heatMap = { ...response, key: getHeatMapKey(), view: viewQuery.view, zoneKey: getMapKey() + viewQuery.zone };
      render();
    }
  }

  async function fetchFixes() {
    if (!getSelectedSite()) return;
    try {
      liveFixes = { key: siteSelect.value, ...(await fetchEndpoint("fixes", { site: siteSelect.value })), receivedMs: performance.now() };
    } finally {
      render(); // the displayed ages keep increasing during an outage
    }
  }

  function render() {
    const { name, map, build, sensors = [] } = getSelectedSite() ?? {};
    const zone = getSelectedZone();
    const hasLayout = Boolean(map) && layout?.key === getMapKey();
    const visibleHeatMap = zone && heatMap?.zoneKey === getMapKey() + floorSelect.value ? heatMap : null;
    const { fixes: latestFixes = [], simulated, problem: errorMessage, receivedMs } = (liveFixes?.key === name && liveFixes) || {};
    const fixes = latestFixes.map((fix) => ({ ...fix, age_s: fix.age_s + (performance.now() - receivedMs) / 1000 }));
    const suggestions = hasLayout ? layout.suggestions.map((suggestion, index) => ({ ...suggestion, rank: index + 1 })) : [];

    floorSelect.hidden = !zone || layout.zones.length < 2;
    viewSelect.hidden = !zone;
    transmitterSelect.hidden = !visibleHeatMap || viewSelect.value !== "level";
    plotPanel.hidden = !(visibleHeatMap || (!map && sensors.length));
    plot.ariaBusy = Boolean(visibleHeatMap) && visibleHeatMap.key !== getHeatMapKey();
    accuracyCard.hidden = !map;
    suggestionCard.hidden = !suggestions.length;
    deviceCard.hidden = !(map || sensors.length);

    setChildren(mapBadges, map?.simulated && createBadge("Simulated survey", "warn"), map && createBadge(`Version ${map.version}`));
    setChildren(buildPanel, createBuildStatus(build, map));
    setChildren(placeholderPanel, plotPanel.hidden && (map || !isBuilding(build)) && createPlotPlaceholder(name, map, hasLayout && !layout.zones.length));
    setChildren(accuracyPanel, map && createAccuracySummary(map, hasLayout ? layout : null));
    setChildren(suggestionPanel, suggestions.length > 0 && createSuggestionTable(suggestions, layout.zones));
    setChildren(liveBadges, fixes.length > 0 && createFreshnessBadges(Math.min(...fixes.map((fix) => fix.age_s)), simulated || map?.simulated, STALE_AFTER_S));
    setChildren(
      devicePanel,
      errorMessage && h("p.error", null, errorMessage),
      fixes.length ? createDeviceTable(fixes) : createEmptyState("No device has been located since this page was opened. Send scans with:", `radioscape map send ${name} scans.csv`),
    );
    if (plotPanel.hidden) return;
    floorPlanControls.selectZone(JSON.stringify([name, zone?.building, zone?.floor, zone?.room]), visibleHeatMap?.bounds_m);
    plot.render({
      heatMap: visibleHeatMap,
      floorPlan: floorPlanControls.getFloorPlan(),
      sensors: !zone || layout.zones.length === 1 ? sensors : [],
      suggestions: suggestions.filter((suggestion) => suggestion.zone === zone?.index),
      fixes: fixes.filter((fix) => fix.x_m != null && (!zone || formatZoneName(fix.zone) === formatZoneName(zone))),
    });
  }

  poll(signal, 1000, fetchSites, sitesAlert.setError);
  poll(signal, 100, fetchMap, mapAlert.setError); // sends at most one request, and only if the selection has changed
  poll(signal, 500, fetchFixes, fixesAlert.setError);
}

function createPlotPlaceholder(siteName, map, isRoomLevelMap) {
  if (!siteName) return createEmptyState("There is no map yet. Drop a survey under “Build a map”, or run:", "radioscape map build survey.csv --site office --server HOST:PORT");
  if (!map) return createEmptyState("This site has no map yet. Drop a survey under “Build a map”, or run:", `radioscape map build survey.csv --site ${siteName} --server HOST:PORT`);
  return isRoomLevelMap ? h("p.muted", null, "This map has rooms and no coordinates, so it has no heat map. Each device's room is listed below.") : createEmptyState("Drawing the map…");
}
