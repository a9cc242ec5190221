// Makes and finds elements, and takes text and files out of the page.
export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so nothing a user or a model writes is ever markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export const button = (onclick, ...children) => Object.assign(element("button", "", ...children), { type: "button", onclick });

/** The server reads formats that a browser cannot show, such as HEIC. `instead` then takes the picture's place. */
export function picture(url, alt, instead) {
  const image = Object.assign(element("img", ""), { src: url, alt });
  image.onerror = () => image.replaceWith(instead);
  return image;
}

/** Text that has only grown is added to, which keeps the reader's selection and is all that a screen reader says. */
export function setText(node, text) {
  const old = node.firstChild;
  if (!old || !text.startsWith(old.data)) node.textContent = text;
  else if (text.length > old.length) old.appendData(text.slice(old.length));
}

/** Moves only those that are out of place, since a node that is moved loses the focus. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  [...parent.children].filter((node) => !wanted.has(node)).forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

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

export function save(file) {
  const href = URL.createObjectURL(file);
  Object.assign(element("a", ""), { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
