// Ranks as bars made of their shards.

const ranksBox = $("ranks");
const slowest = data.ranks[data.slowest];
const MEASURES = {
  memory: {
    of: (shard) => shard.bytes,
    used: (rank) => rank.bytes,
    full: (rank) => rank.capacity || 1,
    text: (rank) => [make("span", "size", `${bytes(rank.bytes)} · `), percent(rank.bytes / (rank.capacity || 1))],
    scale: `A full bar is the rank's memory less its reserve${data.ranks.some((rank) => rank.onDisk) ? ". A dashed one is its room on a disk" : ""}.`,
    shared: () => 0,
    other: "buffers",
    most: data.ranks[data.fullest],
  },
  time: {
    of: (shard) => shard.us,
    used: (rank) => rank.us,
    full: () => slowest.us,
    text: (rank) => [duration(rank.us)],
    scale: `A full bar is the slowest rank's ${duration(slowest.us)}.`,
    shared: (rank) => rank.othersUs,
    other: "kernel calls",
    most: data.gatherIsBottleneck ? null : slowest,
  },
};
const SHARED = "ranks on the same cores";
const manyRanks = data.ranks.length > 16;
// Shards under this part of a bar are drawn as one, which bounds the page's elements.
const thinnest = Math.max(manyRanks ? 0.012 : 0.004, data.ranks.length / 20000);

function segment(tag, className, start, length) {
  const node = make(tag, className);
  node.style.left = `${100 * start}%`;
  node.style.width = `${100 * length}%`;
  if (tag === "button") node.tabIndex = -1;
  return node;
}

function describe(node, text) {
  node.title = text;
  node.setAttribute("aria-label", text);
  return node;
}

function shardSegment(shard) {
  const { table } = shard;
  const node = segment("button", `shard ${table.type}`, shard.start, shard.length);
  if (!manyRanks && shard.length > 0.09) node.textContent = table.name;
  node.onclick = (event) => toggle(table, event, true);
  const figures = `${bytes(shard.bytes)}, ${duration(shard.us)}`;
  return describe(node, `${table.name} on ${shard.rank.name}: ${table.type}, ${figures}`);
}

function drawBar(rank, measure) {
  const bar = make("div", rank.onDisk ? "bar disk" : "bar");
  const full = measure.full(rank);
  const total = rank.shards.reduce((sum, shard) => sum + measure.of(shard), 0);
  // Shards are priced by this version, which may price them above the plan's own total.
  const unit = Math.min(1, measure.used(rank) / total || 1) / full;
  const thin = [];
  let start = 0;
  for (const shard of rank.shards.sort((a, b) => measure.of(b) - measure.of(a))) {
    Object.assign(shard, { start, length: measure.of(shard) * unit, node: null });
    if (shard.length < thinnest) thin.push(shard);
    else bar.append((shard.node = shardSegment(shard)));
    start += shard.length;
  }
  if (thin.length === 1) bar.append((thin[0].node = shardSegment(thin[0])));
  if (thin.length > 1) {
    const rest = segment("button", `rest ${thin[0].table.type}`, thin[0].start, start - thin[0].start);
    rest.onclick = () => search(rank.name);
    bar.append(describe(rest, `${counted(thin.length, "small shard")} on ${rank.name}`));
  }
  const rest = measure.used(rank) / full - start;
  const shared = Math.min(rest, measure.shared(rank) / full);
  for (const [className, title, length] of [["shared", SHARED, shared], ["", measure.other, rest - shared]]) {
    if (length > 0.001) bar.append(Object.assign(segment("span", className, start, length), { title }));
    start += length;
  }
  return bar;
}

function drawRank(rank, measure) {
  const name = make("button", "name", rank.label);
  name.tabIndex = -1;
  name.onclick = () => search(rank.name);
  const value = make("span", "value number", ...measure.text(rank));
  describe(name, `${rank.name}: ${value.textContent}. List its tables.`);
  rank.bar = drawBar(rank, measure);
  return make("div", rank === measure.most ? "rank most" : "rank", name, rank.bar, value);
}

// The latency's two parts, one after the other. The larger is the bottleneck.
function drawLatency() {
  const parts = [[`${slowest.label}, the slowest rank`, slowest.us], ["the gather", data.gatherUs]];
  const tone = (at) => (at === Number(data.gatherIsBottleneck) ? "most" : "");
  const share = slowest.us / (slowest.us + data.gatherUs);
  $("latency").append(
    make("div", "row small", ...parts.map(([name, us], at) => make("span", tone(at), `${name}: ${duration(us)}`))),
    make("div", "bar", segment("span", tone(0), 0, share), segment("span", tone(1), share, 1 - share)),
  );
}

// East Asian characters are about twice as wide as a digit.
const cellsOf = (text) => text.length + (text.match(/[^\0-\u1100]/g)?.length ?? 0);

function drawRanks() {
  const measure = MEASURES[document.querySelector("#measure :checked").value];
  const hosts = [];
  for (const rank of data.ranks) {
    hosts[rank.host] ??= make("div", "host", make("h3", "", `host ${rank.host}`));
    hosts[rank.host].append(drawRank(rank, measure));
  }
  const longest = data.ranks.reduce((length, rank) => Math.max(length, cellsOf(rank.label)), 0);
  ranksBox.style.setProperty("--name", `${longest + 1.5}ch`);
  ranksBox.classList.toggle("time", measure === MEASURES.time);
  ranksBox.classList.toggle("many", manyRanks);
  ranksBox.replaceChildren(...hosts.filter(Boolean));
  ranksBox.querySelector("button").tabIndex = 0;
  $("scale").textContent = measure.scale;
  $("other").textContent = measure.other;
  Object.assign($("shared"), { textContent: SHARED, hidden: !data.ranks.some(measure.shared) });
  $("latency").hidden = measure !== MEASURES.time;
  lightShards();
}

// A shard too thin to have been drawn gets a pin at its place.
function lightShards() {
  for (const node of ranksBox.querySelectorAll(".pin")) node.remove();
  for (const node of ranksBox.querySelectorAll(".lit, .holds")) node.classList.remove("lit", "holds");
  ranksBox.classList.toggle("choosing", chosen !== null);
  for (const { node, rank, start, length } of chosen?.shards ?? []) {
    const lit = node ?? rank.bar.appendChild(segment("span", `pin ${chosen.type}`, start, length));
    lit.classList.add("lit");
    rank.bar.parentNode.classList.add("holds");
  }
  const first = ranksBox.querySelector(".holds");
  if (first && !ranksBox.contains(document.activeElement)) {
    const [row, box] = [first, ranksBox].map((node) => node.getBoundingClientRect());
    if (row.top < box.top || row.bottom > box.bottom) ranksBox.scrollTop += row.top - box.top - 24;
  }
}
