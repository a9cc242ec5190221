// The server's sound: 16-bit mono samples at 24 kHz, in base64.
export const RATE = 24000;

export const decode = (base64) => new Int16Array(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);

export const encode = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));

export const secondsOf = (pieces) => pieces.reduce((sum, { length }) => sum + length, 0) / RATE;

export function wavFile(pieces) {
  const bytes = pieces.reduce((sum, { byteLength }) => sum + byteLength, 0);
  const [short, long] = [(...values) => new Uint16Array(values), (...values) => new Uint32Array(values)];
  const format = [short(1, 1), long(RATE, 2 * RATE), short(2, 16)];
  const header = ["RIFF", long(36 + bytes), "WAVEfmt ", long(16), ...format, "data", long(bytes)];
  return new Blob([...header, ...pieces], { type: "audio/wav" });
}
