// Resizing that gives Pillow's pixels, on which the models were trained. A canvas's own resizing
// differs between browsers, and changes the label of a few photos in a hundred.

/** Weights are whole numbers, in units of 2 ** -BITS. */
const BITS = 22;

const sinc = (/** @type {number} */ x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/**
 * Keys's cubic, with a = -0.5.
 * @param {number} x
 */
function cubic(x) {
  const d = Math.abs(x);
  return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : -0.5 * (((d - 5) * d + 8) * d - 4);
}

/**
 * Costella's Magic Kernel Sharp: a quadratic B-spline, then a sharpening.
 * @param {number[]} sharpening
 */
function magic(sharpening) {
  const reach = (sharpening.length - 1) / 2;
  const spline = (/** @type {number} */ d) =>
    d < 0.5 ? 0.75 - d * d : Math.max(0, 1.5 - d) ** 2 / 2;
  const weight = (/** @type {number} */ x) =>
    sharpening.reduce((sum, tap, i) => sum + tap * spline(Math.abs(x + reach - i)), 0);
  return { radius: reach + 1.5, weight };
}

/** @type {Record<string, {radius: number, weight: (x: number) => number}>} */
const FILTERS = {
  box: { radius: 0.5, weight: () => 1 },
  bilinear: { radius: 1, weight: (x) => 1 - Math.abs(x) },
  hamming: { radius: 1, weight: (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) },
  bicubic: { radius: 2, weight: cubic },
  lanczos: { radius: 3, weight: (x) => sinc(x) * sinc(x / 3) },
  mks2013: magic([-1, 6, -1]),
  mks2021: magic([-1, 6, -35, 204, -35, 6, -1]),
};

/**
 * One new pixel, as a weighted sum of the old ones from `first` on.
 * @typedef {{first: number, weights: Int32Array}} Taps
 */

/**
 * How to resize a line of `from` pixels to `to`, and keep `count` of them from `start` on. What
 * lies outside the line is black.
 * @param {string} interpolation The name of a Pillow filter.
 * @param {{from: number, to: number, start: number, count: number}} line
 * @returns {Taps[]}
 */
export function tapsFor(interpolation, { from, to, start, count }) {
  const name = interpolation.toLowerCase();
  if (name !== "nearest" && !Object.hasOwn(FILTERS, name)) {
    const known = ["nearest", ...Object.keys(FILTERS)].join(", ");
    throw new Error(`The page resizes with ${known}. Received: interpolation=${interpolation}`);
  }
  return Array.from({ length: count }, (_, offset) => {
    const index = start + offset;
    if (index < 0 || index >= to) return { first: 0, weights: new Int32Array() };
    if (name === "nearest" || from === to) return nearest(index, from / to);
    return filtered(name, index, from / to, from);
  });
}

/**
 * @param {number} index
 * @param {number} step
 */
function nearest(index, step) {
  // Adding the steps up settles a centre that lies between two pixels as Pillow does.
  let centre = step / 2;
  for (let i = 0; i < index; i++) centre += step;
  return { first: Math.floor(centre), weights: Int32Array.of(2 ** BITS) };
}

/**
 * @param {string} name
 * @param {number} index
 * @param {number} step
 * @param {number} length
 */
function filtered(name, index, step, length) {
  const { radius, weight } = FILTERS[name];
  const [centre, stretch] = [(index + 0.5) * step, Math.max(step, 1)];
  const first = Math.max(0, Math.floor(centre - radius * stretch + 0.5));
  const end = Math.min(length, Math.floor(centre + radius * stretch + 0.5));
  const exact = Array.from({ length: end - first }, (_, i) => {
    const x = (first + i - centre + 0.5) * (1 / stretch);
    return -radius < x && x <= radius ? weight(x) : 0;
  });
  const total = exact.reduce((sum, value) => sum + value, 0);
  return { first, weights: Int32Array.from(exact, (x) => Math.round((x / total) * 2 ** BITS)) };
}

/**
 * Resizes each row of RGBA pixels, and writes it as a column of `target`, from column `left` on.
 * Doing that twice resizes a picture and leaves it upright. Alpha is not written.
 * @param {ImageData} source
 * @param {Taps[]} taps
 * @param {ImageData} target
 * @param {number} left
 */
export function rowsToColumns({ data, width, height }, taps, target, left = 0) {
  const { data: out, width: stride } = target;
  for (let row = 0; row < height; row++) {
    for (let index = 0; index < taps.length; index++) {
      const { first, weights } = taps[index];
      let red = 1 << (BITS - 1);
      let green = red;
      let blue = red;
      for (let i = 0, at = 4 * (row * width + first); i < weights.length; i++, at += 4) {
        red += data[at] * weights[i];
        green += data[at + 1] * weights[i];
        blue += data[at + 2] * weights[i];
      }
      const to = 4 * (index * stride + left + row);
      out[to] = red >> BITS;
      out[to + 1] = green >> BITS;
      out[to + 2] = blue >> BITS;
    }
  }
}
