// An audio worklet that hands the microphone's sound to the page, as 16-bit samples.
// At 24 kHz this is 32 ms, the step in which the server looks for speech.
const PIECE = 768;

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(PIECE);
  #filled = 0;

  process([[samples]]) {
    for (const sample of samples ?? []) {
      this.#piece[this.#filled++] = Math.round(Math.max(-1, Math.min(1, sample)) * 32767);
      if (this.#filled === PIECE) {
        this.port.postMessage(this.#piece);
        this.#filled = 0;
      }
    }
    // Without an input it may be collected. The browser calls it again for as long as it has one.
    return Boolean(samples);
  }
}

registerProcessor("capture", Capture);
