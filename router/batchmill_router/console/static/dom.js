// Making and updating elements. A string is only ever a text node or an attribute's value, and
// the page's policy forbids every way of turning one into markup.

const SVG = new Set(["svg", "path", "rect", "svg:title"]);
const handlersOf = new WeakMap();

/** `h("a.button", { href, onclick }, "Text", child)`. What is null or false is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag || "div");
  const attributes = isObject(children[0]) ? children.shift() : {};
  const handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) handlers[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes);
  handlersOf.set(Object.assign(element, handlers), handlers);
  element.append(...nodes(children));
  return element;
}

export const isObject = (value) => !!value && Object.getPrototypeOf(value) === Object.prototype;

const isShown = (value) => value !== null && value !== undefined && value !== false;

function nodes(children) {
  const shown = [children].flat(Infinity).filter(isShown);
  return shown.map((child) => (child instanceof Node ? child : new Text(child)));
}

/** Gives `parent` these children, and keeps the nodes it can, so focus and selection survive. */
export function patch(parent, ...children) {
  const restoreFocus = holdFocus();
  merge(parent, children);
  restoreFocus();
}

function merge(parent, children) {
  const spare = [...parent.childNodes];
  const wanted = nodes(children).map((fresh) => {
    const at = spare.findIndex((old) => kindOf(old) === kindOf(fresh));
    return at < 0 ? fresh : update(spare.splice(at, 1)[0], fresh);
  });
  for (const old of spare) old.remove();
  wanted.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

const kindOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || old.getAttribute(name) === value) continue; // the reader opens and closes
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name in handlersOf.get(old)) old[name] = null;
  handlersOf.set(Object.assign(old, handlersOf.get(fresh)), handlersOf.get(fresh));
  merge(old, [...fresh.childNodes]);
  return old;
}

/** What this gives puts a lost focus back where it is now, or on the nearest control left. */
export function holdFocus() {
  const around = [];
  for (let at = focused(); at; at = at.parentElement) around.push(at);
  return () => {
    for (const place of around) {
      if (focused()) return;
      for (const control of [place, ...place.querySelectorAll("a, button, input, summary")]) {
        if (!focused()) control.focus({ preventScroll: true });
      }
    }
  };
}

function focused() {
  const active = document.activeElement;
  return active !== document.body && !active.disabled && active.checkVisibility() ? active : null;
}

/** Each call of what this gives ends the signal that the call before gave. So does `outer`. */
export function latest(...outer) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return AbortSignal.any([...outer, controller.signal]);
  };
}

export function debounced(action, signal, milliseconds = 300) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(() => signal.aborted || action(), milliseconds);
  };
}
