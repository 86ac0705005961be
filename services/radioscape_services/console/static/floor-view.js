// A canvas that shows a floor from above, with axes in meters.
import { computeTicks, createCanvas, getThemeColor } from "./components.js";

const LEFT_MARGIN_PX = 44;
const BOTTOM_MARGIN_PX = 36;
const PADDING_PX = 14;
const MAX_HEIGHT_PX = 620;

/**
 * Return a canvas whose `.draw([x0, y0, x1, y1], drawContent)` fits those bounds with equal axis scales, draws the axes,
 * and calls `drawContent(context, toPixels)`. `toPixels.scale` is in pixels per meter.
 * `.getPointerPositionM(event)` returns a pointer event's position in meters.
 */
export function createFloorView(label) {
  const canvas = createCanvas(label);
  canvas.draw = ([x0, y0, x1, y1], drawContent) => {
    const availableWidth = canvas.clientWidth - LEFT_MARGIN_PX - PADDING_PX;
    if (availableWidth <= 0) return;
    const maxHeight = Math.min(MAX_HEIGHT_PX, Math.max(innerHeight - 240, 300));
    const scale = Math.min(availableWidth / (x1 - x0), maxHeight / (y1 - y0));
    const width = (x1 - x0) * scale;
    const height = (y1 - y0) * scale;
    const left = LEFT_MARGIN_PX + (availableWidth - width) / 2;
    const [context] = canvas.beginFrame(height + PADDING_PX + BOTTOM_MARGIN_PX);
    const toPixels = Object.assign((x, y) => [left + (x - x0) * scale, PADDING_PX + (y1 - y) * scale], { scale });
    canvas.getPointerPositionM = (event) => [x0 + (event.offsetX - left) / scale, y1 - (event.offsetY - PADDING_PX) / scale];

    context.fillStyle = getThemeColor("muted");
    context.strokeStyle = getThemeColor("line");
    context.strokeRect(left, PADDING_PX, width, height);
    context.textAlign = "center";
    for (const x of computeTicks(x0, x1, width / 70)) context.fillText(x, toPixels(x, y0)[0], PADDING_PX + height + 16);
    context.fillText("metres", left + width / 2, PADDING_PX + height + 32);
    context.textAlign = "right";
    for (const y of computeTicks(y0, y1, height / 50)) context.fillText(y, left - 6, toPixels(x0, y)[1] + 4);

    context.save();
    context.beginPath();
    context.rect(left, PADDING_PX, width, height);
    context.clip();
    context.textAlign = "left";
    drawContent(context, toPixels);
    context.restore();
  };
  return canvas;
}
