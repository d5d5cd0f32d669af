// The page's elements, by id and with their types.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function element(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`The page lacks #${id}`);
  return found;
}

export const text = (/** @type {string} */ id) => element(id, HTMLElement);
export const input = (/** @type {string} */ id) => element(id, HTMLInputElement);
