// The frame around whichever diagram is shown: panning, zooming and saving it.

const LETTER_SIZE = 13; // of a diagram's labels, in its own units
const [LEAST_READABLE, READABLE] = [8, 11]; // pixels
const LARGEST_FIT = 1.3;
const [viewport, stage] = [byId("viewport"), byId("stage")];
const zoomer = Panzoom(stage, { canvas: true, minScale: 1, maxScale: 40, step: 0.35, cursor: "grab" });
const shownPicture = () => stage.querySelector("svg");

/** A new picture is fitted, unless its labels would then be too small to read. */
function showPicture(picture) {
  const isNew = picture !== stage.firstChild;
  if (isNew) stage.replaceChildren(picture);
  const drawn = shownPicture();
  for (const button of document.querySelectorAll(".tools button")) button.hidden = !drawn;
  if (!isNew) return;
  if (drawn) {
    const { width, height } = drawn.viewBox.baseVal;
    viewport.style.setProperty("--shape", Math.max(width, viewport.clientWidth / LARGEST_FIT) / height);
    Object.assign(drawn.style, { maxWidth: `${width * LARGEST_FIT}px`, maxHeight: `${height * LARGEST_FIT}px` });
  }
  zoomToReadable();
}

function zoomToReadable() {
  const picture = shownPicture();
  if (!picture || !viewport.clientHeight) return zoomTo(1);
  const { width, height } = picture.viewBox.baseVal;
  const fitted = Math.min((viewport.clientWidth - 12) / width, (viewport.clientHeight - 12) / height);
  zoomTo(LETTER_SIZE * fitted < LEAST_READABLE ? READABLE / (LETTER_SIZE * fitted) : 1);
}

function zoomTo(scale) {
  zoomer.zoom(scale);
  zoomer.pan(0, 0);
}

/** Pan so that these shapes are in sight, if they are not. The zoomer moves the stage in the next frame. */
function bringIntoSight(shapes) {
  requestAnimationFrame(() => {
    if (!shapes.length || !shapes[0].isConnected || zoomer.getScale() === 1) return;
    const [frame, boxes] = [viewport.getBoundingClientRect(), shapes.map((one) => one.getBoundingClientRect())];
    const shift = (low, high) => {
      const [from, to] = [Math.min(...boxes.map((box) => box[low])), Math.max(...boxes.map((box) => box[high]))];
      return from >= frame[low] && to <= frame[high] ? 0 : (frame[low] + frame[high] - from - to) / 2;
    };
    const scale = zoomer.getScale();
    zoomer.pan(shift("left", "right") / scale, shift("top", "bottom") / scale, { relative: true });
  });
}

/** Make a shape a button. The click that ends a drag chooses nothing. */
function pressable(node, name, action) {
  const click = (event) => Math.hypot(event.clientX - pressedAt.x, event.clientY - pressedAt.y) < 6 && action();
  const keydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), action());
  const focus = () => node.matches(":focus-visible") && bringIntoSight([node]);
  const attributes = { role: "button", tabindex: 0, "aria-label": name, click, keydown, focus };
  return filled(node, attributes, [shape("title", {}, name)]);
}

/** The whole diagram as it is lit now, at its own size. */
function pictureAsText() {
  const copy = shownPicture().cloneNode(true);
  const { x, y, width, height } = shownPicture().viewBox.baseVal;
  copy.removeAttribute("style");
  filled(copy, { width, height }, []);
  copy.prepend(
    shape("style", {}, byId("diagram-style").textContent),
    shape("rect", { x, y, width, height, fill: "#fff" }),
  );
  return new XMLSerializer().serializeToString(copy);
}

function download(blob, ending) {
  const address = URL.createObjectURL(blob);
  element("a", { href: address, download: `${state.view}.${ending}` }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

async function savePng() {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(pictureAsText())}`;
  await image.decode();
  const scale = Math.min(3, 4000 / Math.sqrt(image.width * image.height)); // phones refuse a larger canvas
  const canvas = element("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => download(blob, "png"));
}

let pressedAt = { x: 0, y: 0 };
addEventListener("pointerdown", (event) => (pressedAt = { x: event.clientX, y: event.clientY }), true);
viewport.addEventListener("wheel", (event) => (event.ctrlKey || event.metaKey) && zoomer.zoomWithWheel(event));
stage.addEventListener("panzoomchange", () => {
  byId("cropped").hidden = zoomer.getScale() === 1;
  // A finger on a diagram that is not too tall for its frame scrolls the page.
  const tall = shownPicture()?.getBBox().height * shownPicture()?.getScreenCTM().a > viewport.clientHeight;
  stage.style.touchAction = viewport.style.touchAction = tall ? "none" : "pan-y";
});
byId("zoom-in").addEventListener("click", () => zoomer.zoomIn({ animate: false }));
byId("zoom-out").addEventListener("click", () => zoomer.zoomOut({ animate: false }));
byId("fit").addEventListener("click", () => zoomTo(1));
byId("save-svg").addEventListener("click", () =>
  download(new Blob([pictureAsText()], { type: "image/svg+xml" }), "svg"),
);
byId("save-png").addEventListener("click", savePng);
