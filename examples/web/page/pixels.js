// From a photo or a camera frame to the model's pixels.

/**
 * Resize, then crop the centre to `size`. Sizes are [height, width]. A lone number is the length
 * of the shorter side, and null resizes straight to `size`.
 * @typedef {{size: [number, number], resize: [number, number] | number | null}} Fit
 */

/**
 * @param {ImageBitmap} image
 * @param {Fit} fit
 * @returns {Uint8Array} RGB, row by row. Transparent parts lie on white.
 */
export function fitted(image, { size, resize }) {
  const [rows, columns] = size;
  let [height, width] = Array.isArray(resize) ? resize : size;
  if (typeof resize === "number") {
    const cover = Math.max(rows / image.height, columns / image.width);
    const zoom = (cover * resize) / Math.min(rows, columns);
    [height, width] = [Math.round(image.height * zoom), Math.round(image.width * zoom)];
  }
  const context = new OffscreenCanvas(columns, rows).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error("This browser gives no canvas");
  context.fillStyle = "white";
  context.fillRect(0, 0, columns, rows);
  context.imageSmoothingQuality = "high";
  const [left, top] = [Math.ceil((columns - width) / 2), Math.ceil((rows - height) / 2)];
  context.drawImage(image, left, top, width, height);
  const rgba = context.getImageData(0, 0, columns, rows).data;
  return new Uint8Array(rows * columns * 3).map((_, i) => rgba[i + Math.floor(i / 3)]);
}

/**
 * What the server takes for a model of one channel.
 * @param {Uint8Array} rgb
 */
export function grey(rgb) {
  return new Uint8Array(rgb.length / 3).map((_, i) =>
    Math.round(0.299 * rgb[3 * i] + 0.587 * rgb[3 * i + 1] + 0.114 * rgb[3 * i + 2]),
  );
}
