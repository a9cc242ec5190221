// An audio worklet that hands the microphone's sound to the page, as 16-bit samples.
// At 24 kHz this is 32 ms, the step in which the server looks for speech.
const PIECE = 768;

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(PIECE);
  #filled = 0;
  #ended = false;

  constructor() {
    super();
    this.port.onmessage = () => (this.#ended = true);
  }

  process([[samples]]) {
    for (const sample of samples ?? []) {
      this.#piece[this.#filled++] = Math.round(Math.max(-1, Math.min(1, sample)) * 32767);
      if (this.#filled === PIECE) {
        this.port.postMessage(this.#piece);
        this.#filled = 0;
      }
    }
    // Chromium never calls again after a false, and its first call may come before the input is connected.
    return !this.#ended;
  }
}

registerProcessor("capture", Capture);
