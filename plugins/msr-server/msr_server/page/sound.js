// The speaker and the microphone.
const RATE = 24000;

/** Plays 16-bit samples end to end as they arrive. */
export class Player {
  #context;
  #sources = new Set();
  #freeAt = 0;

  constructor(onChange) {
    this.onChange = onChange;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  /** Browsers let sound begin only in answer to a click or a key. */
  unlock() {
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
  }

  decode(base64) {
    const samples = new Int16Array(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    return buffer;
  }

  play(buffer) {
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#sources.delete(source) && this.onChange();
    const start = Math.max(this.#freeAt, this.#context.currentTime + 0.03);
    source.start(start);
    this.#freeAt = start + buffer.duration;
    this.#sources.add(source);
    this.onChange();
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#freeAt = 0;
    this.onChange();
  }
}

/** Starts recording. The function that it gives stops, and resolves to the file. */
export async function record() {
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(microphone);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();
  return async () => {
    recorder.stop();
    microphone.getTracks().forEach((track) => track.stop());
    const data = await recorded;
    return new File([data], "Recording", { type: data.type });
  };
}
