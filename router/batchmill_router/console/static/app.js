// The frame: who is signed in, and which view the address names.

import { batchPath, here, link } from "./address.js";
import { ApiError, get, storedKey, storeKey } from "./api.js";
import { batchView } from "./batch.js";
import { batchesView } from "./batches.js";
import { callsView } from "./calls.js";
import { toast } from "./dialogs.js";
import { h, latest, patch } from "./dom.js";
import { fleetView } from "./fleet.js";
import { live } from "./live.js";
import { newBatchView } from "./new-batch.js";
import { button, empty, heading, loading } from "./parts.js";
import { playgroundView } from "./playground.js";
import { rowView } from "./row.js";
import { scoreView } from "./score.js";
import { signInView } from "./sign-in.js";
import { usageView } from "./usage.js";

// A view takes { me, ids, signal } and gives { nodes, onQuery }. Without `onQuery`, a change of
// the address's query shows it anew.
const VIEWS = [
  [/^\/batches$/, batchesView],
  [/^\/batches\/([\w-]+)$/, batchView],
  [/^\/batches\/([\w-]+)\/rows\/([\w-]+)$/, rowView],
  [/^\/batches\/([\w-]+)\/(calls|lines)\/([\w-]+)$/, callsView],
  [/^\/batches\/([\w-]+)\/score$/, scoreView],
  [/^\/new$/, newBatchView],
  [/^\/playground$/, playgroundView],
  [/^\/fleet$/, fleetView],
  [/^\/usage$/, usageView],
];
const SECTIONS = [
  ["/batches", "Batches"],
  ["/new", "New batch"],
  ["/playground", "Playground"],
  ["/fleet", "Fleet"],
  ["/usage", "Usage"],
];

const main = document.getElementById("view");
let me = null;
let current = {};
const nextView = latest();

/** Waits for the service, if it is away. */
function start() {
  show(({ signal }) => {
    async function load(its) {
      me = await get("/me", {}, its);
      route();
    }
    return { nodes: [live({ signal, load, draw: loading }).element] };
  });
}

function route() {
  if (!me) return;
  const { path } = here();
  const home = me.viewing ? batchPath(me.viewing) : "/batches";
  if (path === "/" || (me.viewing && !path.startsWith(home))) return location.replace(link(home));
  if (path === current.path && current.onQuery) return current.onQuery();
  const [pattern, view] = VIEWS.find(([each]) => each.test(path)) ?? [/^/, missingView];
  show(view, path, path.match(pattern).slice(1));
}

function show(view, path, ids) {
  const isFirst = !current.path;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  current = { path, ...view({ me, ids, signal: nextView() }) };
  main.replaceChildren(...current.nodes.filter(Boolean));
  patch(document.getElementById("top"), frame(path));
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? (isFirst ? null : main))?.focus({ preventScroll: true });
}

function frame(path) {
  const section = ([to, title]) =>
    h("a", { href: link(to), "aria-current": path?.startsWith(to) && "page" }, title);
  const sections = SECTIONS.filter(([to]) => to !== "/fleet" || me?.admin || !me?.keys);
  return [
    button("Skip to the content", () => main.focus(), { class: "skip" }),
    h("a.brand", { href: link("/") }, h("img", { src: "console/icon.svg", alt: "" }), "Batchmill"),
    me && !me.viewing && h("nav", { "aria-label": "Sections" }, sections.map(section)),
    me?.keys &&
      h(
        ".who",
        h("span", me.owner, me.admin && " (admin)"),
        button("Sign out", () => signOut()),
      ),
  ];
}

function signOut(why) {
  storeKey(null);
  me = null;
  document.getElementById("toasts").replaceChildren();
  show(() => signInView(why, start));
}

function missingView() {
  const back = h("a", { href: link("/") }, "Go to the batches");
  return { nodes: [heading("Not found"), empty("The console has no such page", back)] };
}

/** A menu closes on Escape, and when the reader goes elsewhere. */
function closeMenus(event) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    const isInside = menu.contains(event.target);
    if (event.type === "keydown" ? event.key !== "Escape" : isInside) continue;
    menu.open = false;
    if (isInside) menu.querySelector("summary").focus();
  }
}

main.tabIndex = -1;
for (const type of ["click", "focusin", "keydown"]) addEventListener(type, closeMenus);
addEventListener("hashchange", route);
// A button's action need not catch a refusal, or the end of its view.
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof ApiError) toast(event.reason.message, "bad");
  else if (event.reason.name !== "AbortError") return;
  event.preventDefault();
});
addEventListener("signedout", () => {
  if (storedKey()) signOut("The service no longer accepts your key.");
  else if (me || !main.querySelector(".sign-in")) signOut();
});
start();
