const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** How many episodes are drawn at a time, so that any number of them stays quick. */
const PAGE = 20;
const SEVERITY = { drop: 2, review: 1, keep: 0 };
const ORDERS = {
  worst: (a, b) => SEVERITY[b.verdict] - SEVERITY[a.verdict] || b.total - a.total,
  recorded: () => 0,
  shortest: (a, b) => a.rows - b.rows,
  longest: (a, b) => b.rows - a.rows,
};
/** What to look for at the robot. */
const ADVICE = {
  short: "If the recording was stopped before the task was done, drop it.",
  duplicate: "A copy weighs double in training, and may leak into validation. Keep one of the two.",
  scale: "Look for a change between degrees and radians, or in normalisation.",
  frozen: "A sensor or a driver may have stopped sending new values.",
  zeros: "A failed reading is often stored as zeros.",
  wrap: "Calibrate the joint so that its zero lies away from the end of the encoder's range.",
  cut: "The recorder may have stalled, or two takes were joined.",
  swap: "Check the motors' IDs and the order of the joints.",
  lag: "Check the load on the recording computer, and how the streams are synchronised.",
  stuck: "Check the motor's power and overload protection, and whether something blocked it.",
  flip: "Check the joint's direction in the calibration.",
  astray: "Check whether the joint was moved by hand, or by another controller.",
  offset: "Check whether the arm was calibrated anew, or a horn or a belt has slipped.",
  spike: "A lone bad reading often comes from a loose cable or a tracking glitch.",
  jump: "Check for a slipping encoder, a collision or lost readings.",
};

const numbers = data.episodes.map(([, number]) => number);
const needsFiles = numbers.includes(null) || new Set(numbers).size < numbers.length;
const episodes = data.episodes.map(([file, number, rows, verdict, total, found], at) => {
  const findings = found.map(([rule, text, marked], i) => ({ rule, text: data.texts[text], marked, plot: data.plots[`${at} ${i}`] }));
  const name = [needsFiles && data.texts[file], number !== null && `episode ${number}`].filter((part) => part).join(", ");
  const words = [name, ...findings.map(({ rule, text }) => `${rule} ${text}`)].join(" ").toLowerCase();
  return { number, name, rows, verdict, total, findings, words };
});
let chosen = [];

function drawFindings(details) {
  const { findings, total } = details.episode;
  const width = details.clientWidth - 26;
  const parts = findings.map(({ rule, text, marked, plot: drawn }) =>
    html("div", { class: "finding" },
      html("p", {}, html("span", { class: "rule" }, rule), text),
      ADVICE[rule] && html("p", { class: "quiet" }, ADVICE[rule]),
      drawn && plot(drawn, data.bands[drawn.name], marked, width),
      drawn === undefined && rule !== "unread" && html("p", { class: "quiet" }, "Only the worst episodes have plots, to keep this page small."),
    ));
  if (total > findings.length) {
    parts.push(html("p", { class: "finding quiet" }, `The JSON report has ${count(total - findings.length, "more finding")}.`));
  }
  details.replaceChildren(details.firstChild, ...parts);
}

function episodeRow(episode) {
  const { name, rows, verdict, total, findings } = episode;
  const cells = [html("b", { class: verdict }, verdict), html("b", {}, name), html("span", { class: "quiet" }, count(rows, "row"))];
  if (!total) return html("div", { class: "episode" }, html("div", { class: "row" }, ...cells));
  const more = total > 1 && html("span", { class: "quiet" }, ` and ${total - 1} more`);
  const details = html("details", { class: "episode" }, html("summary", { class: "row" }, ...cells, html("span", {}, findings[0].text, more)));
  details.episode = episode;
  details.addEventListener("toggle", () => details.open && drawFindings(details));
  return details;
}

function showMore() {
  const list = byId("episodes");
  list.append(...chosen.slice(list.children.length, list.children.length + PAGE).map(episodeRow));
  byId("more").hidden = list.children.length === chosen.length;
}

function choose() {
  const verdicts = [...document.querySelectorAll("#verdicts :checked")].map((box) => box.value);
  const [query, rule] = [byId("search").value.trim().toLowerCase(), byId("rule").value];
  // A number means that episode, and not every sentence with those digits.
  const matches = /^\d+$/.test(query) && !numbers.includes(null)
    ? (episode) => episode.number === Number(query)
    : (episode) => query.split(/\s+/).every((word) => episode.words.includes(word));
  chosen = episodes
    .filter((episode) => verdicts.includes(episode.verdict) && matches(episode))
    .filter((episode) => !rule || episode.findings.some((finding) => finding.rule === rule))
    .sort(ORDERS[byId("sort").value]);
  byId("shown").textContent = `${chosen.length.toLocaleString("en")} of ${count(episodes.length, "episode")}`;
  byId("numbers").value = `[${chosen.map(({ number }) => number).sort((a, b) => a - b).join(", ")}]`;
  byId("episodes").replaceChildren();
  showMore();
}

/** The verdicts side by side, where a bad afternoon shows as a block. The worst is drawn last. */
function drawStrip() {
  const strip = byId("strip");
  strip.width = strip.clientWidth;
  const [context, style, each] = [strip.getContext("2d"), getComputedStyle(strip), strip.width / episodes.length];
  for (const [verdict, color] of [["keep", "--strip-keep"], ["review", "--strip-review"], ["drop", "--drop"]]) {
    context.fillStyle = style.getPropertyValue(color);
    episodes.forEach((episode, at) => {
      if (episode.verdict === verdict) context.fillRect(Math.floor(at * each), 0, Math.max(Math.ceil(each) - 2, 2), 1);
    });
  }
}

function redraw() {
  drawStrip();
  document.querySelectorAll(".episode[open]").forEach(drawFindings);
}

if (episodes.length) {
  const rules = episodes.flatMap(({ findings }) => [...new Set(findings.map(({ rule }) => rule))]);
  for (const rule of [...new Set(rules)].sort()) {
    byId("rule").append(html("option", { value: rule }, `${rule} (${rules.filter((other) => other === rule).length})`));
  }
  byId("numbers").parentNode.hidden = needsFiles;
  byId("numbers").addEventListener("focus", (event) => event.target.select());
  for (const id of ["verdicts", "controls"]) byId(id).addEventListener("input", choose);
  byId("more").addEventListener("click", showMore);
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  choose();
  drawStrip();
}
byId("pictures")?.append(...data.pictures.map(camera));
byId("histograms")?.append(...data.histograms.map(({ key, joints }) =>
  html("details", { class: "card", open: "" }, html("summary", {}, key), html("div", { class: "joints" }, ...joints.map(histogram)))));
