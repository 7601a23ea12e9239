// A fleet's page.

const tableOf = ([headers, ...rows]) => makeTable(headers.map((header) => header.replace("~", "")), rows);
const milliseconds = (ms) => duration(1000 * ms);

function draw(parent, tag, attributes, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function drawPlot(plot) {
  const [rate, p99, target] = data.asked;
  const [left, width, height] = [62, 400, 230];
  const most = data.curve.at(-1)[0];
  const x = (perSecond) => (width * perSecond) / most;
  const y = (ms) => height * (1 - ms / data.top);
  // An inner svg clips what rises past the top.
  const area = draw(plot, "svg", { x: left, width: width + 6, height: height + 1 });
  const line = (name, points) => draw(area, "polyline", { class: name, points: points.map(([at, ms]) => `${x(at)},${y(ms)}`).join(" ") });
  const label = (name, across, down, anchor, text) => draw(plot, "text", { class: name, x: left + across, y: down, "text-anchor": anchor }, text);
  line("", [[0, data.top], [0, 0], [most, 0]]);
  line("target", [[0, target], [most, target]]);
  line("p50", data.curve.map(([at, p50]) => [at, p50]));
  line("p99", data.curve.map(([at, , ms]) => [at, ms]));
  draw(area, "circle", { cx: x(rate), cy: y(p99), r: 5 });
  label("target", -6, y(target) + 4, "end", milliseconds(target));
  label("p99", 6, y(data.curve[0][2]) - 7, "start", "p99");
  label("", -6, y(data.curve[0][1]) + 4, "end", "p50");
  for (const share of [0, 0.5, 1]) label("", width * share, height + 16, "middle", whole(+(most * share).toPrecision(3)));
  label("", width / 2, height + 34, "middle", "requests a second");
  plot.ariaLabel = `The p99 is ${milliseconds(p99)} at ${whole(rate)} requests a second, and the target ${milliseconds(target)}.`;
}

$("title").textContent = document.title;
$("summary").textContent = data.summary.join(" · ");
$("headlines").append(...data.headlines.map(headline));
$("pools").append(tableOf(data.pools));
$("others").append(tableOf(data.others));
$("points").append(tableOf([[">Requests a second", ">p50", ">p99"], ...data.curve.map(([at, ...times]) => [whole(at), ...times.map(milliseconds)])]));
for (const [caption, items] of Object.entries(data.sources)) {
  $("sources").append(make("h2", "", caption), make("ul", "", ...items.map((item) => make("li", "", item))));
}
drawPlot($("plot"));
