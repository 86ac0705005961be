// Technology colors and labels, shared by all cards of the Spectrum page.
import { createSwatch, getPaletteColor, h } from "../components.js";

const technologies = ["bluetooth", "wifi", "zigbee", "other"]; // in palette order; new ones are appended

export function getTechnologyColor(technology) {
  if (!technologies.includes(technology)) technologies.push(technology);
  return getPaletteColor(technologies.indexOf(technology));
}

export const createTechnologyLabel = (technology) => h("span", null, createSwatch(getTechnologyColor(technology)), technology);
export const formatPercent = (fraction) => (fraction > 0 && fraction < 0.001 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`);
