// The frame around whichever diagram is shown: its size, its highlight and its legend, and saving it.

const LETTER_SIZE = 13; // of all of a diagram's text, in its own units
const [READABLE, LARGEST] = [11.05 / LETTER_SIZE, 1.25]; // the scales between which a diagram opens
const FONT = "Helvetica, Arial, sans-serif";
const [viewport, stage] = [byId("viewport"), byId("stage")];
const shownPicture = () => stage.querySelector("svg");
const isBesideText = () => getComputedStyle(byId("picture")).position === "sticky";

/** The scale at which a picture just fits. In one column the page scrolls, so only the width counts. */
function fittingScale(svg, byHeight = isBesideText()) {
  const { width, height } = svg.viewBox.baseVal;
  const room = viewport.getBoundingClientRect();
  return Math.min((room.width - 2) / width, byHeight ? (room.height - 2) / height : Infinity);
}

const fitsWhole = (svg) => fittingScale(svg) >= READABLE;
const fitsAcross = (svg) => fittingScale(svg, false) >= READABLE;

let zoom = null; // a scale that the reader chose, and the picture that it is for
let legend = null;

/** A picture that is too large for its frame keeps its letters readable, and scrolls. */
function showPicture(picture, key) {
  stage.replaceChildren(picture);
  byId("picture-tools").hidden = !shownPicture();
  if (!shownPicture()) return;
  if (zoom?.key !== key) zoom = { key, scale: null };
  setScale(zoom.scale ?? Math.max(READABLE, Math.min(LARGEST, fittingScale(picture))));
}

function setScale(scale) {
  const { width, height } = shownPicture().viewBox.baseVal;
  filled(shownPicture(), { width: Math.ceil(width * scale), height: Math.ceil(height * scale) }, []);
}

/** About the middle of the frame. */
function zoomTo(scale) {
  const ratio = scale / shownScale();
  const [x, y] = [viewport.clientWidth / 2, viewport.clientHeight / 2];
  const [left, top] = [(viewport.scrollLeft + x) * ratio - x, (viewport.scrollTop + y) * ratio - y];
  setScale((zoom.scale = scale));
  viewport.scrollTo(left, top);
}

const shownScale = () => shownPicture().getAttribute("width") / shownPicture().viewBox.baseVal.width;
const zoomBy = (factor) => zoomTo(Math.max(0.1, Math.min(5, shownScale() * factor)));

/** Scroll the frame, and never the page, so that these shapes are in sight. */
function bringIntoSight(shapes) {
  if (!shapes.length) return;
  const [frame, boxes] = [viewport.getBoundingClientRect(), shapes.map((one) => one.getBoundingClientRect())];
  const shift = (low, high) => {
    const [from, to] = [Math.min(...boxes.map((box) => box[low])), Math.max(...boxes.map((box) => box[high]))];
    return from >= frame[low] && to <= frame[high] ? 0 : (from + to - frame[low] - frame[high]) / 2;
  };
  viewport.scrollBy(shift("left", "right"), shift("top", "bottom"));
}

const pressable = (node, name, key, action) => filled(node, asButton(name, key, action), [shape("title", {}, name)]);
const outlines = (group) => group.querySelectorAll("path, polygon, rect");

/** A highlight is made of plain attributes, which every renderer reads. Words never fade, so all stay readable. */
function fade(group) {
  const { paper, line, muted } = data.colours;
  const isBox = group.classList.contains("node");
  for (const part of outlines(group)) {
    if (isBox) filled(part, { fill: paper, stroke: line }, []);
    else if (part.getAttribute("fill") !== paper) part.setAttribute("opacity", 0.2);
  }
  for (const text of group.querySelectorAll("text")) text.setAttribute("fill", muted);
  group.classList.add("faded");
}

function embolden(box) {
  filled(outlines(box)[0], { stroke: data.colours.ink, "stroke-width": 2.5 }, []);
  box.classList.add("chosen");
}

const nameColour = (name) => [...new Set(Object.values(data.labels))].indexOf(name) % data.colours.names.length;

/** `brief` goes under the picture. `shows` and `more` go only with a saved one, which has no glossary. */
function showLegend(given) {
  legend = given;
  const name = (text) => element("span", { class: "label", style: `background:var(--name-${nameColour(text)})` }, text);
  const signs = [
    element("span", { class: "swatch" }),
    "raises",
    element("span", { class: "swatch dashed" }),
    "lowers. ",
  ];
  show(byId("legend"), legend && ["Read upward.", signs, legend.brief, legend.names.map((text) => [" ", name(text)])]);
}

function portKey(ports) {
  const named = Object.keys(data.ports).filter((port) => ports.includes(port));
  return named.length > 0 && `Entered by ${named.map((port) => `${port}: ${portInWords(port)}`).join(", ")}.`;
}

/** With room to spare, for a renderer whose font is wider. */
function wrappedText(text, width) {
  const pen = Object.assign(element("canvas").getContext("2d"), { font: `${LETTER_SIZE * 1.2}px ${FONT}` });
  const lines = [""];
  for (const word of text.match(/[^ ]{1,20} ?| /gu) ?? []) {
    if (pen.measureText(lines.at(-1) + word.trimEnd()).width > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines;
}

/** The whole diagram as it is lit, between its question and its legend, so that it stands alone on a slide. */
function pictureAsText() {
  const { ink, muted, paper, raises, lowers, names } = data.colours;
  const [copy, box, margin] = [shownPicture().cloneNode(true), shownPicture().viewBox.baseVal, 14];
  const width = Math.ceil(Math.max(box.width, 520)) + 2 * margin;
  const parts = [];
  let y = 4;
  const words = (text, x, look) => shape("text", { x, y, fill: ink, ...look }, text);
  function write(text, look) {
    for (const line of wrappedText(text, width - 2 * margin)) ((y += 18), parts.push(words(line, margin, look)));
  }
  const inRow = account.n_rows > 1 ? ` of row ${rowNumber()}` : "";
  write(`${data.model}: the ${account.explains} is ${signed(account.effect)}${meanOfRows()}`, {
    "font-weight": "bold",
  });
  chosenRow().texts.forEach((_, run) => {
    const pieces = ownText(chosenRow(), run);
    const kept = piecesKept(pieces, (piece) => piece.changed, PROMPT_FOLDS);
    const text = pieces.map((piece, i) => (kept[i] ? piece.text : i && !kept[i - 1] ? "" : " … ")).join("");
    if (!run || pieces.some((piece) => piece.changed)) write(`${run ? "baseline" : "prompt"}${inRow}: ${text}`);
  });
  if (account.baseline_model) write(`the baseline is run in ${account.baseline_model}`);
  write(legend.shows);
  for (const title of copy.querySelectorAll("title")) title.remove();
  parts.push(filled(copy, { x: (width - box.width) / 2, y: y + 10, width: box.width, height: box.height }, []));
  y += box.height + 30;
  const swatch = (x, stroke, dashes) =>
    shape("path", { d: `M${x},${y - 4}h28`, stroke, "stroke-width": 3, "stroke-dasharray": dashes });
  parts.push(swatch(margin, raises), words("raises the score", margin + 34));
  parts.push(swatch(margin + 160, lowers, "7 3"), words("lowers it", margin + 194));
  write(present(["Read upward.", legend.brief, legend.more]).join(" "), { fill: muted });
  for (const name of legend.names) {
    y += 20;
    parts.push(shape("rect", { x: margin, y: y - 12, width: 28, height: 14, rx: 4, fill: names[nameColour(name)] }));
    parts.push(words(name, margin + 34));
  }
  const size = { width, height: Math.ceil(y + margin) };
  const look = { viewBox: `0 0 ${width} ${size.height}`, "font-family": FONT, "font-size": LETTER_SIZE };
  const page = shape("svg", { ...size, ...look }, shape("rect", { ...size, fill: paper }), parts);
  return new XMLSerializer().serializeToString(page);
}

function download(blob, ending) {
  const address = URL.createObjectURL(blob);
  element("a", { href: address, download: `${state.view}.${ending}` }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

const saveSvg = () => download(new Blob([pictureAsText()], { type: "image/svg+xml" }), "svg");

async function savePng() {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(pictureAsText())}`;
  await image.decode();
  const scale = Math.min(3, 4000 / Math.sqrt(image.width * image.height)); // phones refuse a larger canvas
  const canvas = element("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => download(blob, "png"));
}
