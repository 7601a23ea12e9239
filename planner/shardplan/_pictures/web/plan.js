// The summary, the list of tables, and what ties the page together.

const PAGE_ROWS = 50;
const COLUMNS = {
  Table: "name", Sharding: "type", On: "where", ">Rows": "rows", ">Weights": "bytes", ">Work": "us",
};
const HEADERS = Object.keys(COLUMNS);
const collator = new Intl.Collator("en", { numeric: true });
let chosen = null;
let order = { key: "us", sign: -1 };
let listed = [];

function link() {
  for (const rank of data.ranks) rank.shards = [];
  data.tables.forEach((table, index) => {
    table.index = index;
    table.shards = table.shards.map(([at, row, rows, column, columns, bytes, us]) => {
      const shard = { table, rank: data.ranks[at], row, rows, column, columns, bytes, us };
      shard.rank.shards.push(shard);
      return shard;
    });
    const groups = new Set(table.shards.map((shard) => shard.rank.group));
    table.words = [table.name, table.type, ...groups].join("\n").toLowerCase();
  });
}

function drawSummary() {
  $("title").textContent = document.title;
  $("size").textContent = data.size.join(" · ");
  $("links").hidden = !data.served;
  if (data.served) {
    $("download").href = `../v1/plans/${data.id}`;
    $("download").download = `plan-${data.id.slice(0, 12)}.json`;
  }
  for (const [caption, figure, detail] of data.headlines) {
    const parts = [make("dt", "", caption), make("dd", "figure", figure), make("dd", "faint small", detail)];
    $("headlines").append(make("div", "card", ...parts));
  }
  const groups = data.groups.map(([type, ...cells]) => [chip(type), ...cells]);
  $("groups").append(makeTable(data.groupHeaders, groups), make("p", "faint small", data.outputs));
  if (data.skipped.length) {
    const skipped = makeTable(["Skipped", "For", "Because"], data.skipped);
    $("groups").append(make("details", "", make("summary", "small", "Skipped preferences"), skipped));
  }
}

function markRow(row, isChosen) {
  row?.classList.toggle("chosen", isChosen);
  row?.querySelector("button").setAttribute("aria-pressed", isChosen);
}

function tableRow(table) {
  const name = make("button", "", table.name);
  name.tabIndex = -1;
  const figures = [whole(table.rows), bytes(table.bytes), duration(table.us)];
  const row = makeRow(HEADERS, [name, chip(table.type), table.where, ...figures]);
  markRow(row, table === chosen);
  row.onclick = () => choose(table === chosen ? null : table);
  return row;
}

// Rows are made as the reader nears them.
function listUpTo(count) {
  const body = $("tables");
  for (const table of listed.slice(body.rows.length, count)) body.append(tableRow(table));
}

function matching(query) {
  const rank = data.ranks.find(({ name }) => name.toLowerCase() === query);
  if (rank) return [...new Set(rank.shards.map((shard) => shard.table))];
  const words = query.split(/\s+/);
  return data.tables.filter((table) => words.every((word) => table.words.includes(word)));
}

function drawList() {
  const { key, sign } = order;
  const compare = typeof data.tables[0][key] === "string" ? collator.compare : (a, b) => a - b;
  listed = matching($("search").value.trim().toLowerCase());
  listed.sort((a, b) => sign * compare(a[key], b[key]) || a.index - b.index);
  $("tables").replaceChildren();
  $("list").scrollTop = 0;
  listUpTo(PAGE_ROWS);
  $("tables").querySelector("button")?.setAttribute("tabindex", 0);
  $("count").textContent = `${whole(listed.length)} of ${whole(data.tables.length)}`;
  Object.values(COLUMNS).forEach((column, at) => {
    const header = $("columns").rows[0].cells[at];
    if (column === key) header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    else header.removeAttribute("aria-sort");
  });
}

function sortButton([header, key]) {
  const button = make("button", "", header.replace(">", ""));
  button.onclick = () => {
    order = { key, sign: order.key === key ? -order.sign : header[0] === ">" ? -1 : 1 };
    drawList();
  };
  return button;
}

function search(text) {
  $("search").value = text;
  drawList();
}

function choose(table, reveal = false) {
  chosen = table;
  history.replaceState(null, "", table ? `#${encodeURIComponent(table.name)}` : "#");
  markRow($("tables").querySelector(".chosen"), false);
  const row = $("tables").rows[listed.indexOf(table)];
  markRow(row, true);
  if (reveal && row) $("list").scrollTop = row.offsetTop - $("list").clientHeight / 3;
  lightShards();
  drawDetail();
}

// The box is one stop for Tab. Inside it, the arrow keys move among the buttons of its rows.
function rove(box, rowSelector) {
  box.addEventListener("focusin", ({ target }) => {
    if (!target.matches("button")) return;
    box.querySelector('button[tabindex="0"]')?.setAttribute("tabindex", -1);
    target.tabIndex = 0;
  });
  box.addEventListener("keydown", (event) => {
    const row = event.target.closest(rowSelector);
    if (!row || event.altKey || event.ctrlKey || event.metaKey) return;
    const rows = [...box.querySelectorAll(rowSelector)];
    const buttons = (node) => [...node.querySelectorAll("button")];
    const [y, x] = [rows.indexOf(row), buttons(row).indexOf(event.target)];
    const to = {
      ArrowUp: [y - 1, x], ArrowDown: [y + 1, x], ArrowLeft: [y, x - 1], ArrowRight: [y, x + 1],
      Home: [0, 0], End: [rows.length - 1, 0],
    }[event.key];
    if (!to) return;
    event.preventDefault();
    const among = buttons(rows[to[0]] ?? row);
    among[Math.max(0, Math.min(to[1], among.length - 1))].focus();
  });
}

function chooseFromAddress() {
  const named = data.tables.find((table) => `#${encodeURIComponent(table.name)}` === location.hash);
  if (named) choose(named, true);
  return named;
}

// A few ranks leave room for the list beneath them, and the chosen table then stands higher.
function arrange() {
  if (manyRanks) return;
  $("groups").after($("finder"));
  $("detail").before($("groups"));
}

link();
arrange();
drawSummary();
$("columns").append(makeRow(HEADERS, Object.entries(COLUMNS).map(sortButton), "th"));
drawRanks();
drawList();
if (!chooseFromAddress()) choose(data.tables[data.chosen] ?? null, true);
rove(ranksBox, ".rank");
rove($("tables"), "tr");
$("measure").onchange = drawRanks;
$("search").oninput = drawList;
$("search").onkeydown = ({ key }) => {
  if (key === "Enter" && listed.length) choose(listed[0]);
};
$("list").onscroll = ({ target }) => {
  const left = target.scrollHeight - target.scrollTop - target.clientHeight;
  if (left < 400) listUpTo($("tables").rows.length + PAGE_ROWS);
};
window.onhashchange = chooseFromAddress;
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    if ($("search").value) search("");
    else choose(null);
  } else if (event.key === "/" && event.target !== $("search")) {
    event.preventDefault();
    $("search").focus();
  }
});
