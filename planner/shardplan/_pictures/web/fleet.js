// A fleet's page.

const tableOf = ([headers, ...rows]) => makeTable(headers.map((header) => header.replace("~", "")), rows);
const milliseconds = (ms) => duration(1000 * ms);

function draw(parent, tag, attributes, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

// From 0 to `most`, in at most five steps of 1, 2 or 5 times a power of ten.
function ticks(most) {
  const power = 10 ** Math.floor(Math.log10(most / 5));
  const step = power * [1, 2, 5, 10].find((times) => 5 * times * power >= most);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, at) => at * step);
}

// It is drawn anew at each width, so that its words keep their size.
function drawPlot(plot) {
  const [rate, p99, target] = data.asked;
  const [left, height, most] = [58, plot.clientHeight - 40, data.curve.at(-1)[0]];
  const width = Math.max(plot.clientWidth - left - 20, 0);
  const x = (perSecond) => (width * perSecond) / most;
  const y = (ms) => height * (1 - ms / data.top);
  plot.replaceChildren();
  // An inner svg clips what rises past the top.
  const area = draw(plot, "svg", { x: left, width: width + 6, height: height + 1 });
  const line = (name, points) => draw(area, "polyline", { class: name, points: points.map(([at, ms]) => `${x(at)},${y(ms)}`).join(" ") });
  const label = (name, across, down, anchor, text) => draw(plot, "text", { class: name, x: left + across, y: down, "text-anchor": anchor }, text);
  for (const ms of [0, target / 2, target]) {
    const name = ms === target ? "target" : "";
    line(name, [[0, ms], [most, ms]]);
    label(name, -6, y(ms) + 4, "end", ms && milliseconds(ms));
  }
  for (const at of ticks(most)) label("", x(at), height + 16, "middle", whole(at));
  label("", width / 2, height + 34, "middle", "requests a second");
  line("", [[rate, 0], [rate, p99]]);
  line("p50", data.curve.map(([at, p50]) => [at, p50]));
  line("p99", data.curve.map(([at, , ms]) => [at, ms]));
  draw(area, "circle", { class: "p99", cx: x(rate), cy: y(p99), r: 5 });
  plot.ariaLabel = `The p99 is ${milliseconds(p99)} at ${whole(rate)} requests a second, and the target ${milliseconds(target)}.`;
}

$("title").textContent = document.title;
$("summary").textContent = data.summary.join(" · ");
$("pools").append(tableOf(data.pools), make("p", "faint", data.tables));
$("headlines").append(...data.headlines.map(headline));
$("others").append(tableOf(data.others));
$("points").append(tableOf([[">Requests a second", ">p50", ">p99"], ...data.curve.map(([at, ...times]) => [whole(at), ...times.map(milliseconds)])]));
for (const [caption, items] of Object.entries(data.sources)) {
  $("sources").append(make("h2", "", caption), make("ul", "", ...items.map((item) => make("li", "", item))));
}
new ResizeObserver(() => drawPlot($("plot"))).observe($("plot").parentNode);
