// Helpers for making and finding elements.
export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so nothing a user or a model writes is ever markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export const button = (onclick, ...children) => Object.assign(element("button", "", ...children), { type: "button", onclick });

export const picture = ({ url, name }) => Object.assign(element("img", ""), { src: url, alt: name });
