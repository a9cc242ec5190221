// The microphone, as a recording or as a stream of samples.
import { ServerError } from "./api.js";

const REFUSALS = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings, by the address bar.",
  NotFoundError: "No microphone was found. Connect one.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

async function open() {
  if (!navigator.mediaDevices) throw new Error("Browsers give a page the microphone only on localhost or over HTTPS.");
  // Without echo cancellation, a reply from open speakers would interrupt itself.
  const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true, channelCount: 1 };
  return navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(REFUSALS[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  });
}

/** Starts recording. The function that it gives stops, and resolves to the file. */
export async function record() {
  const stream = await open();
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();
  return async () => {
    recorder.stop();
    stream.getTracks().forEach((track) => track.stop());
    const data = await recorded;
    return new File([data], "Recording", { type: data.type });
  };
}

/** Calls `onSamples` with each piece, at the context's rate, until `signal` aborts. Resolves to the track. */
export async function listen(context, onSamples, signal) {
  const stream = await open();
  const [track] = stream.getAudioTracks();
  // The user may have given up while the browser asked for permission.
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url)).catch(() => {
    throw new ServerError({}, 0);
  });
  signal.throwIfAborted();
  const source = new MediaStreamAudioSourceNode(context, { mediaStream: stream });
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
  capture.port.onmessage = ({ data }) => signal.aborted || onSamples(data);
  source.connect(capture);
  signal.addEventListener("abort", () => {
    source.disconnect();
    capture.port.postMessage("end");
  });
  return track;
}
