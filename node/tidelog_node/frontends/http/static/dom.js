// Creates and updates DOM elements. Strings always become text nodes, so they cannot inject markup.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "title"]);

// The conventional hyperscript function: `h("td.number", {title: "..."}, ...children)`. The
// attributes are optional.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

// Updates only the nodes that differ, so that a refresh preserves selection, focus and typed input.
export function patchChildren(parent, children) {
  const newNodes = children.filter(Boolean);
  newNodes.forEach((newNode, index) => {
    const oldNode = parent.childNodes[index];
    if (!oldNode) parent.append(newNode);
    else if (oldNode.nodeName !== newNode.nodeName) oldNode.replaceWith(newNode);
    else if (oldNode.isEqualNode(newNode)) return;
    else if (oldNode.nodeType === Node.TEXT_NODE) oldNode.data = newNode.data;
    else {
      for (const name of oldNode.getAttributeNames()) {
        if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
      }
      for (const { name, value } of newNode.attributes) oldNode.setAttribute(name, value);
      patchChildren(oldNode, [...newNode.childNodes]);
    }
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}
