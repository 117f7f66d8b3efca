"use strict";
// Text only ever enters the page as text nodes, so no label or path is taken for markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const short = (value) => String(Number(value.toPrecision(4)));

/** The middle row of one of `count` equal parts of an episode. */
function middle(part, count, rows) {
  const start = Math.floor((part * rows) / count);
  return (start + Math.max(Math.floor(((part + 1) * rows) / count) - 1, start)) / 2;
}

/** Pairs of row and value: the means of the parts, but single rows around the sharpest turn. */
function pointsOf({ rows, range: [low, high], levels, turn, turn_row }) {
  const first = turn_row - (turn.length - 1) / 2;
  const exact = turn.map((value, i) => [first + i, value]).filter(([row]) => row >= 0 && row < rows);
  const means = [...bytes(levels)].map((level, i, all) => [middle(i, all.length, rows), low + (level / 255) * (high - low)]);
  const reach = (turn.length + rows / means.length) / 2;
  return [...means.filter(([row]) => Math.abs(row - turn_row) > reach), ...exact].sort((a, b) => a[0] - b[0]);
}

/** Round values between two ends, about `count` of them. */
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

/** A joint over the rows of its episode, with its partner and the band of the other episodes. */
function plot({ name, lines }, band, marked, width) {
  const [height, left, right, top, bottom] = [210, 52, 14, 8, 24];
  const { rows } = lines[0];
  const series = lines.map(pointsOf);
  const edges = band.map((edge) => edge.map((value, i) => [(i / (edge.length - 1)) * (rows - 1), value]));
  const values = [...series, ...edges].flat().map(([, value]) => value);
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max((high - low) * 0.06, Math.abs(high) * 1e-4) || 1;
  [low, high] = [low - margin, high + margin];

  const x = (row) => left + (row / Math.max(rows - 1, 1)) * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low)) * (height - top - bottom);
  const path = (points) => points.map(([row, value]) => `${x(row).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${name} by row` });
  picture.append(svg("polygon", { class: "band", points: path([...edges[0], ...edges[1].reverse()]) }));
  for (const value of ticks(low, high, 5)) {
    picture.append(
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    );
  }
  for (const row of ticks(0, rows - 1, width / 70, 1)) {
    picture.append(svg("text", { x: x(row), y: height - 6, "text-anchor": "middle" }, row ? String(row) : "row 0"));
  }
  if (marked) {
    const [start, stop] = [x(marked[0]) - 5, x(marked[1] - 1) + 5];
    picture.append(svg("rect", { class: "marked", x: start, width: stop - start, y: top, height: height - top - bottom }));
  }
  const styles = ["own", "partner"];
  picture.append(...series.map((points, i) => svg("polyline", { class: styles[i], points: path(points) })).reverse());

  const key = (shape, text) => html("span", {}, svg("svg", { "aria-hidden": true }, shape), text);
  const stroke = (style) => svg("line", { class: style, x2: 22, y1: 5, y2: 5 });
  const area = (style) => svg("rect", { class: style, width: 22, height: 10 });
  return html("figure", {}, picture, html("figcaption", { class: "legend quiet" },
    key(stroke("own"), name),
    lines[1] && key(stroke("partner"), lines[1].key),
    key(area("band"), "80% of the episodes, stretched to this length"),
    marked && key(area("marked"), "the rows in question"),
  ));
}

function histogram({ name, range: [low, high], shares }) {
  const most = Math.max(...shares);
  const bars = shares.map((share, i) => {
    const height = share && Math.max(share / most, 0.03);
    return svg("rect", { class: "bar", x: i, width: 0.85, y: 1 - height, height });
  });
  const frame = { viewBox: `0 0 ${shares.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": `histogram of ${name}` };
  const ends = low === high ? [`always ${short(low)}`] : [short(low), short(high)];
  return html("figure", {}, html("figcaption", {}, name), svg("svg", frame, ...(low === high ? [] : bars)),
    html("p", { class: "ends quiet" }, ...ends.map((end) => html("span", {}, end))));
}

function camera({ name, shape: [height, width, channels = 1], pixels }) {
  const canvas = html("canvas", { width, height, role: "img", "aria-label": `a frame of ${name}` });
  const [image, values] = [new ImageData(width, height), bytes(pixels)];
  for (let i = 0; i < width * height; i++) {
    for (let color = 0; color < 3; color++) image.data[4 * i + color] = values[channels * i + (channels < 3 ? 0 : color)];
    image.data[4 * i + 3] = 255;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return html("figure", {}, canvas, html("figcaption", { class: "quiet" }, name));
}
