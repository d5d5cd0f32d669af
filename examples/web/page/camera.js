// The camera's frames.

/**
 * Shows the camera in `video`, and yields its newest frame each time. It ends, and frees the
 * camera, once `signal` is aborted, even if the user has yet to give leave.
 * @param {HTMLVideoElement} video
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<ImageBitmap>}
 */
export async function* frames(video, signal) {
  if (!isSecureContext) throw new Error("A browser gives the camera only to https or localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  const release = () => {
    for (const track of stream.getTracks()) track.stop();
    if (video.srcObject === stream) video.srcObject = null;
  };
  if (signal.aborted) return release();
  signal.addEventListener("abort", release);
  video.srcObject = stream;
  await video.play();
  while (!signal.aborted) {
    if (!stream.active) throw new Error("The camera stopped.");
    const frame = await createImageBitmap(video);
    if (!signal.aborted) yield frame;
    frame.close();
    await new Promise(requestAnimationFrame);
  }
}
