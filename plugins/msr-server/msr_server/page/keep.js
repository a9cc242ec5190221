// Takes things out of the page: text to the clipboard, and a file to disk.
import { element } from "./elements.js";

/** `source` is the button, which says for a moment how it went. */
export function copy(text, source) {
  const label = (source.dataset.label ??= source.textContent);
  // Unlike `navigator.clipboard`, this also works on a page that came over plain HTTP.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  source.textContent = document.execCommand("copy") ? "Copied" : "The browser would not copy";
  document.removeEventListener("copy", fill);
  setTimeout(() => (source.textContent = label), 2000);
}

export function save(file, name) {
  const href = URL.createObjectURL(file);
  Object.assign(element("a", ""), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
