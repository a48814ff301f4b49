"use strict";
// Everything from the data goes in as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const [diagram, slider, detail] = ["diagram", "slider", "detail"].map((id) => document.getElementById(id));
const paths = data.paths.map((path, i) => ({ ...path, rank: i + 1 }));
const titles = {
  rank: "#", value: "value", standard_error: "s.e.", patch_effect: "patch", restore_effect: "restore",
  order: "order", path: "path",
};
const columns = Object.keys(titles).filter((key) => paths.some((path) => key in path));
let chosen = null;

function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  child.className = className;
  return child;
}

function signed(value) {
  const size = Math.abs(value);
  return (value < 0 ? "-" : "+") + (size === 0 || size >= 1e-3 ? size.toFixed(4) : size.toExponential(2));
}

function draw() {
  const top = paths.slice(0, Number(slider.value));
  const sums = new Map();
  for (const path of top) for (const id of path.edges) sums.set(id, (sums.get(id) || 0) + path.value);
  // A chosen path stays in sight even when the slider leaves it out.
  for (const id of chosen ? chosen.edges : []) if (!sums.has(id)) sums.set(id, chosen.value);
  const nodes = new Set([...top, ...(chosen ? [chosen] : [])].flatMap((path) => path.nodes));
  const widest = Math.max(...[...sums.values()].map(Math.abs)) || 1;
  const lit = new Set(chosen ? [...chosen.edges, ...chosen.nodes] : []);
  for (const id of new Set(paths.flatMap((path) => [...path.edges, ...path.nodes]))) {
    const shape = document.getElementById(id);
    shape.classList.toggle("hidden", !sums.has(id) && !nodes.has(id));
    shape.classList.toggle("lit", lit.has(id));
    if (!sums.has(id)) continue;
    const [line, value, { thin, thick }] = [shape.querySelector("path"), sums.get(id), data.style];
    line.setAttribute("stroke", value < 0 ? data.style.negative : data.style.positive);
    line.setAttribute("stroke-dasharray", value < 0 ? "5,2" : "none");
    line.setAttribute("stroke-width", thin + ((thick - thin) * Math.abs(value)) / widest);
  }
  diagram.classList.toggle("choosing", chosen !== null);
  for (const path of paths) {
    path.row.classList.toggle("undrawn", path.rank > top.length);
    path.row.setAttribute("aria-selected", path === chosen);
  }
  const sum = top.reduce((total, path) => total + path.value, 0);
  document.getElementById("drawn").textContent = `${top.length}: ${signed(sum)} of ${signed(data.total)}`;
}

function choose(path) {
  chosen = path === chosen ? null : path;
  detail.replaceChildren();
  if (chosen) describe(chosen);
  else add(detail, "p", "Choose a path to light it, and to see its formula and its heads' attention.");
  draw();
}

function describe(path) {
  add(detail, "h2", `${path.path}  =  ${signed(path.value)}`);
  const formula = add(detail, "p", "", "formula");
  for (const piece of path.formula.split(/(\^\{.*?\}|_[A-Za-z]+)/)) {
    if (piece.startsWith("^")) add(formula, "sup", piece.slice(2, -1));
    else if (piece.startsWith("_")) add(formula, "sub", piece.slice(1));
    else formula.append(piece);
  }
  for (const head of path.heads) {
    add(detail, "p", `${head.name}: attention from token ${head.query}`);
    for (const [side, weights] of Object.entries(head.weights)) {
      const strip = add(detail, "div", "", "strip");
      add(strip, "span", side, "side");
      weights.forEach((weight, at) => {
        const token = add(strip, "span", data.tokens[side][at], at === head.query ? "token query" : "token");
        token.style.background = `rgba(11, 98, 164, ${weight})`;
        token.style.color = weight > 0.55 ? "white" : "";
        token.title = `${at}: ${weight.toFixed(3)}`;
      });
    }
  }
}

function sort(key, heading) {
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const compare = key === "path"
    ? (a, b) => a.path.localeCompare(b.path, "en", { numeric: true })
    : (a, b) => (a[key] ?? 0) - (b[key] ?? 0);
  document.querySelector("tbody").append(...[...paths].sort((a, b) => direction * compare(a, b)).map((p) => p.row));
}

for (const key of columns) {
  const heading = add(document.querySelector("thead tr"), "th");
  add(heading, "button", titles[key]).addEventListener("click", () => sort(key, heading));
}
for (const path of paths) {
  path.row = add(document.querySelector("tbody"), "tr");
  path.row.tabIndex = 0;
  for (const key of columns) {
    const plain = ["rank", "order", "path"].includes(key);
    add(path.row, "td", path[key] === null ? "" : plain ? path[key] : signed(path[key]));
  }
  path.row.addEventListener("click", () => choose(path));
  path.row.addEventListener("keydown", (event) => event.key === "Enter" && choose(path));
}
slider.max = paths.length;
slider.value = Math.min(20, paths.length);
slider.addEventListener("input", draw);
choose(null);
