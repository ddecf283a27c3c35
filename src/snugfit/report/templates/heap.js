"use strict";
const ROWS = 4, ROW_GAP = 6, ZOOM = 40;
const tip = document.getElementById("tip");

function formatSize(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(2)} ${"KMGTP"[power - 1]}iB` : `${bytes} B`;
}

// The last place in an ascending list whose value is at most `value`.
function floorIndex(list, value) {
  let low = 0, high = list.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (list[middle] <= value) low = middle; else high = middle;
  }
  return low;
}

function drawHeap(figure) {
  const { sizes, labelOf, labels, jumps } = JSON.parse(figure.querySelector("script").textContent);
  const canvas = figure.querySelector("canvas");
  const starts = new Float64Array(sizes.length);
  let total = 0;
  sizes.forEach((size, place) => { starts[place] = total; total += size; });
  const jumpPlaces = jumps.map(([place]) => place);
  let from = 0, span = total;

  // One search for each pixel, so the time does not grow with the number of chunks.
  function paint() {
    const scale = devicePixelRatio, style = getComputedStyle(canvas);
    const width = canvas.width = Math.round(canvas.clientWidth * scale);
    const pitch = (canvas.height = canvas.clientHeight * scale) / ROWS;
    const context = canvas.getContext("2d"), perPixel = span / (width * ROWS);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const colours = labels.map(([kind]) => colour(kind));
    const mark = (pixel, fill, thickness, gap) => {
      context.fillStyle = fill;
      context.fillRect(pixel % width, Math.floor(pixel / width) * pitch, thickness, pitch - gap * scale);
    };
    let previous = -1;
    for (let pixel = 0; pixel < width * ROWS; pixel++) {
      const place = floorIndex(starts, from + (pixel + 0.5) * perPixel);
      const isEdge = pixel && place !== previous && sizes[place] > 4 * perPixel;
      if (!isEdge) mark(pixel, colours[labelOf[place]], 1, ROW_GAP);
      previous = place;
    }
    for (const place of jumps.length > 1 && jumps.length < 1000 ? jumpPlaces : []) {
      const pixel = Math.floor((starts[place] - from) / perPixel);
      if (pixel >= 0) mark(pixel, colour("ink"), scale, 2);
    }
  }

  function offsetAt(event) {
    const row = Math.min(ROWS - 1, Math.floor(event.offsetY / canvas.clientHeight * ROWS));
    return from + span * (row + event.offsetX / canvas.clientWidth) / ROWS;
  }

  canvas.addEventListener("pointermove", (event) => {
    const place = floorIndex(starts, offsetAt(event));
    const [first, base] = jumps[floorIndex(jumpPlaces, place)];
    const address = BigInt(base) + BigInt(starts[place] - starts[first]);
    tip.textContent = `${formatSize(sizes[place])} (${sizes[place]} bytes)\n`
      + `at 0x${address.toString(16)}\n${labels[labelOf[place]][1]}`;
    tip.hidden = false;
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
  canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
  canvas.addEventListener("click", (event) => {
    const centre = offsetAt(event);
    span = canvas.classList.toggle("zoomed") ? total / ZOOM : total;
    from = Math.max(0, Math.min(centre - span / 2, total - span));
    paint();
  });
  new ResizeObserver(paint).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
}

document.querySelectorAll("figure.heap").forEach(drawHeap);
