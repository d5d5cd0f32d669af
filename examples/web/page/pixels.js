// From a photo or a camera frame to the model's pixels, as in keras_janus/media/preprocessing.py.

import { rowsToColumns, tapsFor } from "./resample.js";

/** A photo is read in strips of this many rows, since phones limit the area of a canvas. */
const STRIP = 256;

/**
 * Resize, then crop the centre to `size`. Sizes are [height, width].
 * @typedef {object} Fit
 * @property {[number, number]} size
 * @property {[number, number] | number | null} resize A lone number is the length of the shorter
 *   side, and null resizes straight to `size`.
 * @property {string} interpolation
 * @property {boolean} [round_crop] Whether half of an odd margin goes to the even pixel, not down.
 */

/**
 * @param {ImageBitmap} image
 * @param {Fit} fit
 * @param {number} channels With 1, the picture turns grey before it is resized.
 * @returns {Uint8Array} RGB, row by row. Transparent parts lie on white.
 */
export function fitted(image, fit, channels) {
  const [rows, columns] = fit.size;
  const [height, width] = resizedSize(image, fit);
  const [down, across] = [height, width].map((to, axis) => {
    const [from, count] = [[image.height, image.width][axis], fit.size[axis]];
    const half = Math.floor((to - count) / 2);
    const up = fit.round_crop && (to - count) % 2 && half % 2;
    return tapsFor(fit.interpolation, { from, to, start: up ? half + 1 : half, count });
  });
  // Pixels are rounded after each direction. Pillow 13 starts downwards where that saves it work.
  const downFirst = image.height - height > Math.max(0, 2 * (image.width - width));
  const [first, second] = downFirst ? [down, across] : [across, down];
  const between = new ImageData(downFirst ? image.width : image.height, first.length);
  for (const [start, strip] of strips(image, downFirst)) {
    if (channels === 1) makeGrey(strip.data);
    rowsToColumns(strip, first, between, start);
  }
  const done = new ImageData(first.length, second.length);
  rowsToColumns(between, second, done);
  const [rgba, rgb] = [done.data, new Uint8Array(rows * columns * 3)];
  for (let i = 0; i < rows * columns; i++) {
    const at = 4 * (downFirst ? (i % columns) * rows + Math.floor(i / columns) : i);
    for (let colour = 0; colour < 3; colour++) rgb[3 * i + colour] = rgba[at + colour];
  }
  return rgb;
}

/**
 * @param {ImageBitmap} image
 * @param {Fit} fit
 */
function resizedSize({ height, width }, { size, resize }) {
  if (typeof resize !== "number") return resize ?? size;
  const [rows, columns] = size;
  const [wanted, had] = rows * width > columns * height ? [rows, height] : [columns, width];
  // One division of whole numbers, so that an exact result is not rounded down.
  const divisor = had * Math.min(rows, columns);
  return [height, width].map((side) => Math.floor((side * wanted * resize) / divisor));
}

/**
 * @param {ImageBitmap} image
 * @param {boolean} transposed Whether the picture's columns become the rows.
 * @returns {Generator<[number, ImageData]>} Each strip's first row, and its pixels.
 */
function* strips(image, transposed) {
  const [width, height] = transposed ? [image.height, image.width] : [image.width, image.height];
  const context = new OffscreenCanvas(width, STRIP).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error("This browser gives no canvas");
  context.fillStyle = "white";
  for (let top = 0; top < height; top += STRIP) {
    context.resetTransform();
    context.fillRect(0, 0, width, STRIP);
    context.translate(0, -top);
    if (transposed) context.transform(0, 1, 1, 0, 0, 0);
    context.drawImage(image, 0, 0);
    const strip = context.getImageData(0, 0, width, Math.min(STRIP, height - top));
    // A canvas beyond this browser's own limits is not even white.
    if (!strip.data[3]) {
      throw new Error(`The picture is too large for this browser: ${image.width}x${image.height}`);
    }
    yield [top, strip];
  }
}

/**
 * The luma of ITU-R 601, with weights in units of 2 ** -16.
 * @param {Uint8ClampedArray} rgba
 */
function makeGrey(rgba) {
  for (let at = 0; at < rgba.length; at += 4) {
    const luma = (19595 * rgba[at] + 38470 * rgba[at + 1] + 7471 * rgba[at + 2] + 32768) >> 16;
    rgba[at] = rgba[at + 1] = rgba[at + 2] = luma;
  }
}
