// The chosen table: its grid, and why it is there.

const MOST_LISTED = 500;
const LEAST_HEIGHT = 22; // in pixels
const LEAST_WIDTH = 0.03; // of the grid's

const span = (start, size) => unbroken(size === 1 ? whole(start) : `${whole(start)}-${whole(start + size - 1)}`);
const shares = (edges) => edges.slice(1).map((edge, at) => (edge - edges[at]) / edges.at(-1));
const tracks = (parts, least) => parts.map((share) => `minmax(${least}, ${1e6 * share}fr)`).join(" ");

function drawGrid(table) {
  const [down, across] = table.edges.map(shares);
  const height = down.length > 1 ? Math.min(400, 100 + 24 * down.length) : across.length > 1 ? 120 : 64;
  const grid = make("div", `grid ${table.type}`);
  grid.style.height = `${height}px`;
  grid.style.gridTemplate = `${tracks(down, `${LEAST_HEIGHT}px`)} / ${tracks(across, `${100 * LEAST_WIDTH}%`)}`;
  for (const [device, ...parts] of table.tiles) {
    const label = make("p", "", ...parts.map(unbroken));
    grid.append(Object.assign(make("div", `tile ${device}`, label), { title: parts.join(" · ") }));
  }
  const stretched = Math.min(...down) * height < LEAST_HEIGHT / 2 || Math.min(...across) < LEAST_WIDTH / 2;
  return [grid, ...(stretched ? [make("p", "faint small", "The thinnest tiles are drawn larger than they are.")] : [])];
}

function listShards(table) {
  const shown = table.shards.slice(0, MOST_LISTED);
  const rows = shown.map((shard) => [
    Object.assign(make("span", "word", shard.rank.label), { title: shard.rank.name }), whole(shard.rank.host), span(shard.row, shard.rows),
    span(shard.column, shard.columns), bytes(shard.bytes), duration(shard.us),
  ]);
  const title = `${shown.length < table.shards.length ? "The first " : ""}${counted(shown.length, "shard")}`;
  const list = makeTable(["Rank", "Host", "Rows", "Columns", ">Weights", ">Work"], rows);
  return make("details", "", make("summary", "faint small", title), list);
}

function reasons(why) {
  const choices = why.choices.map(([type, ...cells]) => [chip(type), ...cells.map(unbroken)]);
  return [
    make("p", "", why.verdict),
    makeTable(["Choice", "On", ">Latency", ">Change"], choices),
    make("p", "faint small", data.choicesNote),
    ...(why.ruledOut.length ? [makeTable(["Ruled out", "Within", "Because"], why.ruledOut)] : []),
  ];
}

// `ask` and `failure` are the service's, which adds them to the pages that it serves.
async function fillReasons(box, table) {
  if (!table.why && data.served) {
    box.append(make("p", "faint", "Trying the other choices…"));
    try {
      table.why = await ask(`plans/${data.id}/tables/${table.index}`);
    } catch (problem) {
      return box.replaceChildren(failure("The reasons could not be loaded.", problem, drawDetail));
    }
  }
  const command = make("code", "", "shardplan show PLAN --table NAME");
  const absent = make("p", "faint", "This file explains only the busiest tables. ", command, " explains any.");
  box.replaceChildren(...(table.why ? reasons(table.why) : [absent]));
}

function drawDetail() {
  if (!chosen) {
    const hint = "Choose a table or a shard, to see how the table is cut and why it is there.";
    return $("detail").replaceChildren(make("p", "faint", hint));
  }
  const size = make("p", "faint", `${chosen.shape} · ${bytes(chosen.bytes)}`);
  const facts = chosen.facts.flatMap(([key, text]) => [make("dt", "faint", key), make("dd", "", text)]);
  const why = make("div", "stack why");
  $("detail").replaceChildren(
    make("div", "row", make("h2", "", chosen.name), size),
    ...drawGrid(chosen),
    make("dl", "", ...facts),
    listShards(chosen),
    make("h3", "", "Why here"),
    why,
  );
  fillReasons(why, chosen);
}
