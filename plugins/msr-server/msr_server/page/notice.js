// Says what went wrong in plain words, and offers to try again.
import { key, ServerError } from "./api.js";
import { byId } from "./elements.js";

export const NO_MODEL = "The server no longer has this model. Reload the page to see the ones that it has.";
const BY_STATUS = {
  0: "The server cannot be reached. Check that it is still running.",
  404: NO_MODEL,
  413: "This message is too large for the server. Attach fewer or smaller files.",
  429: "The server is busy with other requests.",
};

function explain(error) {
  if (!(error instanceof ServerError)) return error.message;
  if (error.status === 401) return key() ? "That API key is wrong. Enter the right one above." : "This server needs its API key. Enter it above.";
  if (error.code === "context_length_exceeded") return "This message is too long for the model, even by itself. Shorten it, or attach less.";
  const cause = error.message.replace(/\.?$/, ".");
  if (error.file) return `“${error.file}” could not be used: ${cause}`;
  return BY_STATUS[error.status] ?? `The server ${error.status < 500 ? "refused this" : "failed to answer"}: ${cause}`;
}

export function showFailure(error, retry) {
  byId("problem").textContent = explain(error);
  byId("notice").hidden = false;
  byId("retry").hidden = !retry;
  byId("retry").onclick = retry;
  if (error.status === 401) {
    byId("unlock").hidden = false;
    byId("key").focus();
  }
}

export const needsKey = () => !byId("unlock").hidden;

/** The request for a key stays until there is one that works. */
export function clearFailure() {
  if (!needsKey()) byId("notice").hidden = true;
}

export function keyWorks() {
  byId("unlock").hidden = true;
  clearFailure();
}
