// Tabs, and the links between a source line and all that came from it. The state is "#kernel/tab/line" in the address.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const kernels = all("main");
const keysOf = (element) => element.dataset.at.split(" ");
let state = { kernel: 0, tab: "overview", keys: [] };

function mark(root, name, keys) {
  for (const element of all(`.${name}`, root)) element.classList.remove(name);
  const selector = keys.map((key) => `[data-at~="${CSS.escape(key)}"]`).join(",");
  for (const element of selector ? all(selector, root) : []) element.classList.add(name);
}

function choose(buttons, pages, chosen) {
  buttons.forEach((button, place) => button.setAttribute("aria-pressed", place === chosen));
  pages.forEach((page, place) => (page.hidden = place !== chosen));
}

// Brings a pane's first marked element into view or, if asked again, the next one below what is in view.
function reveal(pane, again) {
  const marked = all(".picked", pane);
  const view = pane.getBoundingClientRect();
  const top = (element) => element.getBoundingClientRect().top;
  if (!again && marked.some((element) => top(element) >= view.top && top(element) < view.bottom - 20)) return;
  const target = (again && marked.find((element) => top(element) > view.bottom)) || marked[0];
  if (target) pane.scrollTop += top(target) - view.top - view.height / 4;
}

function show(change, again = false) {
  state = { ...state, ...change };
  const main = kernels[state.kernel];
  const panes = all(".pane", main);
  const tab = Math.max(panes.findIndex((pane) => pane.dataset.name === state.tab), 0);
  choose(all("header button"), kernels, state.kernel);
  choose(all(".made > nav button", main), panes, tab);
  mark(main, "picked", state.keys);
  reveal(main.querySelector(".source"), false);
  reveal(panes[tab], again);
  if (location.protocol !== "about:") history.replaceState(null, "", `#${state.kernel}/${state.tab}/${state.keys}`);
}

function showAddress() {
  const [kernel, tab, keys] = location.hash.slice(1).split("/");
  show({ kernel: kernels[+kernel] ? +kernel : 0, tab: tab || "overview", keys: keys ? keys.split(",") : [] });
}

all("header button").forEach((button, kernel) => (button.onclick = () => show({ kernel, keys: [] })));
for (const main of kernels) {
  const panes = all(".pane", main);
  all(".made > nav button", main).forEach((button, n) => (button.onclick = () => show({ tab: panes[n].dataset.name })));
  main.onclick = ({ target }) => {
    const linked = target.closest("[data-at]");
    if (!linked || String(getSelection())) return;
    const again = Boolean(linked.closest(".source")) && String(keysOf(linked)) === String(state.keys);
    show({ keys: keysOf(linked) }, again);
  };
  main.onmouseover = ({ target }) => {
    const linked = target.closest("[data-at]");
    mark(main, "near", linked ? keysOf(linked) : []);
    for (const cell of all(".same", main)) cell.classList.remove("same");
    const { thread } = target.dataset;
    for (const cell of thread ? all(`[data-thread="${thread}"]`, target.parentNode) : []) cell.classList.add("same");
  };
}
if (kernels.length) {
  addEventListener("hashchange", showAddress);
  showAddress();
}
