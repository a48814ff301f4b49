// Making elements and formatting numbers. Whatever comes from the data goes in as text, never as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (parent, ...children) => parent.replaceChildren(...present(children));
const paragraph = (...children) => element("p", {}, children);
const note = (...children) => element("p", { class: "note" }, children);
const notice = (...children) => element("p", { class: "notice" }, children);
const code = (text) => element("code", {}, text);
const link = (text, action, key) => element("button", { class: "link", click: action, "data-focus": key }, text);
const heading = (...words) => element("h2", {}, words);
const subheading = (...words) => element("h3", {}, words);
const labelled = (label, content) =>
  element(
    content.matches("select") ? "label" : "div",
    { class: "labelled" },
    element("span", { class: "note" }, label),
    content,
  );
const own = (table, key) => (Object.hasOwn(table, key) ? table[key] : null);
const known = (value) => value !== null && value !== undefined;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sumOf = (records) => sum(records.map((record) => record.value));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const quoted = (token) => `"${token.replaceAll(" ", "\u00a0")}"`;
const tone = (value) => (value < 0 ? "lowers" : "raises");

/** Four decimals, or three figures where those would show too little. */
function unsigned(value) {
  const size = Math.abs(value);
  return size === 0 || (size >= 1e-3 && size < 1e7)
    ? size.toFixed(4)
    : size.toExponential(2).replace(/\D(?=\d$)/, "$&0");
}

const signed = (value) => (value < 0 ? "−" : "+") + unsigned(value);

function percent(value, whole) {
  const share = (100 * value) / whole;
  return `${share < 0 ? "−" : ""}${Math.abs(share).toFixed(Math.abs(share) < 0.95 ? 1 : 0)}%`;
}

/** Shares of an effect that is near zero would mislead. */
const shareOfEffect = (value) => (explanation?.has_shares ? percent(value, account.effect) : null);

/** The attributes that make something which is no button act as one. */
function asButton(name, key, action) {
  const keydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), action());
  return { role: "button", tabindex: 0, "aria-label": name, "data-focus": key, click: action, keydown };
}

function announce(text) {
  byId("status").textContent = text;
  clearTimeout(announce.timer);
  announce.timer = setTimeout(() => (byId("status").textContent = ""), 1800);
}

/** A line of code with a button that copies it. A notebook's frame may be denied the clipboard. */
function copyable(text, what) {
  const line = code(text);
  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      announce("Copied");
    } catch {
      getSelection().selectAllChildren(line);
      announce(document.execCommand("copy") ? "Copied" : "Selected: copy it with the keyboard");
    }
  }
  const button = element("button", { click: copy, "aria-label": `Copy the ${what}` }, "Copy");
  return element("div", { class: `copyable ${what}` }, line, button);
}
