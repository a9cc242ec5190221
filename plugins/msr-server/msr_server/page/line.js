// The socket of /v1/realtime.
import * as api from "./api.js";

// About 15 s of sound. A connection that has died without a word shows only in what piles up unsent.
const MAX_UNSENT_BYTES = 1_000_000;

/** Resolves to a function that sends an event. The line stays open until it is lost or `signal` aborts. */
export async function connect(query, onEvent, onLost, signal) {
  const url = new URL(`v1/realtime?${new URLSearchParams(query)}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  // A page cannot set a socket's headers, and a subprotocol cannot hold every character.
  const key = encodeURIComponent(api.key()).replaceAll("(", "%28").replaceAll(")", "%29");
  const socket = new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${key}`] : [])]);
  signal.addEventListener("abort", () => socket.close());
  socket.onmessage = ({ data }) => signal.aborted || onEvent(JSON.parse(data));
  const opened = await new Promise((resolve) => {
    socket.onopen = () => resolve(true);
    socket.onclose = () => resolve(false);
  });
  if (!opened) {
    signal.throwIfAborted();
    // A browser does not say why a socket failed. A request meets the same cause, and is told.
    await api.models();
    throw new Error("The server answers, but a live line to it cannot be opened. A proxy in between may not pass WebSockets.");
  }
  socket.onclose = onLost;
  return (event) => {
    if (socket.bufferedAmount > MAX_UNSENT_BYTES) onLost();
    else if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(event));
  };
}
