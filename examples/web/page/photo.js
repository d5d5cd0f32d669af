// From a file to an upright picture, as in keras_janus/media/images.py.

/** As in Python, a colour profile is not applied. */
const AS_STORED = /** @type {const} */ ({ colorSpaceConversion: "none" });
/** Beyond it, a browser's canvas stays blank, and gives no error. */
const LONGEST_SIDE = 32767;
const ORIENTATION_TAG = 0x0112;
/**
 * For each EXIF orientation, the matrix that sets a picture upright, about its centre.
 * @type {Record<number, [number, number, number, number] | undefined>}
 */
const TURNS = {
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

/** A picture that the browser would decode, but to other pixels than `classify` does. */
export class Refusal extends Error {}

/**
 * @param {Blob} file
 * @returns {Promise<ImageBitmap>}
 */
export async function readPhoto(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  if (isDeepGreyPng(bytes)) {
    // Cameras store 10, 12 or 14 bits in 16, which `classify` scales by values that are lost here.
    throw new Refusal("it is a grey PNG of 16 bits, of which a browser keeps 8. Save it with 8.");
  }
  // Chromium turns other formats itself, but not WebP. No browser may turn that a second time.
  const exif = takeWebpExif(bytes);
  const image = await createImageBitmap(new Blob([bytes]), AS_STORED);
  if (Math.max(image.width, image.height) > LONGEST_SIDE) {
    const size = `${image.width}x${image.height}`;
    image.close();
    throw new Refusal(`a side may have at most ${LONGEST_SIDE} pixels. Received: ${size}`);
  }
  const turn = exif && TURNS[orientation(exif)];
  if (!turn) return image;
  const [width, height] = turn[0] ? [image.width, image.height] : [image.height, image.width];
  const context = new OffscreenCanvas(width, height).getContext("2d");
  if (!context) throw new Error("This browser gives no canvas");
  context.setTransform(...turn, width / 2, height / 2);
  context.drawImage(image, -image.width / 2, -image.height / 2);
  image.close();
  return context.canvas.transferToImageBitmap();
}

/** @param {Uint8Array} bytes */
function isDeepGreyPng(bytes) {
  const [bits, colourType] = bytes.subarray(24, 26);
  return String.fromCharCode(...bytes.subarray(12, 16)) === "IHDR" && bits === 16 && !colourType;
}

/**
 * A WebP file's EXIF data, if it has any. They are blanked in `bytes`.
 * @param {Uint8Array} bytes
 */
function takeWebpExif(bytes) {
  const name = (/** @type {number} */ at) => String.fromCharCode(...bytes.subarray(at, at + 4));
  if (name(0) !== "RIFF" || name(8) !== "WEBP") return undefined;
  for (let at = 12; at + 8 <= bytes.length; ) {
    const size = new DataView(bytes.buffer).getUint32(at + 4, true);
    const [start, end] = [at + 8, at + 8 + size];
    if (name(at) === "EXIF") {
      // Some writers keep the six bytes that start these data in a JPEG.
      const exif = bytes.slice(name(start) === "Exif" ? start + 6 : start, end);
      bytes.fill(0, start, end);
      return new DataView(exif.buffer);
    }
    at = end + (size % 2);
  }
  return undefined;
}

/**
 * @param {DataView} exif A TIFF header, and the table of tags to which it points.
 * @returns {number} 1, for upright, if the tag is absent or the data are cut short.
 */
function orientation(exif) {
  if (exif.byteLength < 8) return 1;
  const little = exif.getUint8(0) === "I".charCodeAt(0);
  const table = exif.getUint32(4, little);
  if (table + 2 > exif.byteLength) return 1;
  const end = Math.min(exif.byteLength, table + 2 + 12 * exif.getUint16(table, little));
  for (let at = table + 2; at + 12 <= end; at += 12) {
    if (exif.getUint16(at, little) === ORIENTATION_TAG) return exif.getUint16(at + 8, little);
  }
  return 1;
}
