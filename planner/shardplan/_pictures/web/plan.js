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

function connect() {
  for (const rank of data.ranks) rank.shards = [];
  data.tables.forEach((table, index) => {
    table.index = index;
    table.shards = table.shards.map(([at, row, rows, column, columns, bytes, us]) => {
      const shard = { table, rank: data.ranks[at], row, rows, column, columns, bytes, us };
      shard.rank.shards.push(shard);
      return shard;
    });
    const groups = new Set(table.shards.map((shard) => shard.rank.group));
    table.words = [table.fullName, table.type, table.where, ...groups].join("\n").toLowerCase();
  });
}

function drawSummary() {
  $("title").textContent = document.title;
  $("size").textContent = data.size.join(" · ");
  $("headlines").append(...data.headlines.map((line) => Object.assign(headline(line), { className: "card" })));
  $("headlines").style.setProperty("--count", data.headlines.length);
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
  row.onclick = (event) => toggle(table, event);
  return row;
}

// Rows are made as the reader nears them.
function listUpTo(count) {
  const body = $("tables");
  for (const table of listed.slice(body.rows.length, count)) body.append(tableRow(table));
}

// The tables that have every word. A rank's name means that rank, so gpu:1 is not gpu:10.
function matching(query) {
  const ranks = new Map(data.ranks.map((rank) => [rank.name.toLowerCase(), rank]));
  const tests = (ranks.has(query) ? [query] : query.split(/\s+/)).map((word) => {
    const held = new Set(ranks.get(word)?.shards.map((shard) => shard.table));
    return (table) => (ranks.has(word) ? held.has(table) : table.words.includes(word));
  });
  const isNamed = ({ name, fullName }) => [name, fullName].some((text) => text.toLowerCase() === query);
  return data.tables.filter((table) => isNamed(table) || tests.every((test) => test(table)));
}

function drawList() {
  const { key, sign } = order;
  const compare = typeof data.tables[0][key] === "string" ? collator.compare : (a, b) => a - b;
  const typed = $("search").value.trim();
  const query = typed.toLowerCase();
  // The name as it was typed comes first, then in another case or with its module's path.
  const exactness = ({ name, fullName }) => [name, fullName].includes(typed) + `:${fullName.toLowerCase()}`.endsWith(`:${query}`);
  listed = matching(query);
  listed.sort((a, b) => exactness(b) - exactness(a) || sign * compare(a[key], b[key]) || a.index - b.index);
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
  return button("", header.replace(">", ""), () => {
    order = { key, sign: order.key === key ? -order.sign : header[0] === ">" ? -1 : 1 };
    drawList();
  });
}

function search(text) {
  $("search").value = text;
  drawList();
}

function choose(table, reveal = false) {
  chosen = table;
  history.replaceState(null, "", table ? `#${encodeURIComponent(table.name)}` : location.href.split("#")[0]);
  markRow($("tables").querySelector(".chosen"), false);
  if (reveal) listUpTo(listed.indexOf(table) + PAGE_ROWS);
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

// Scrolls to the chosen table, unless its grid is in sight.
function showDetail() {
  const { top } = $("detail").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 240) $("detail").scrollIntoView();
}

function openTable(table) {
  choose(table, true);
  showDetail();
}

// A key's click has no `detail`. It does not scroll, so that the button with the focus stays in sight.
function toggle(table, click, reveal = false) {
  choose(table === chosen ? null : table, reveal);
  if (chosen && click.detail) showDetail();
}

// An address may spell a name in several ways: `a:b` and `a%3Ab`.
function linkedTable() {
  const name = new URLSearchParams(`name=${location.hash.slice(1).replace(/[+&]/g, encodeURIComponent)}`).get("name");
  return data.tables.find((table) => table.name === name || table.fullName === name);
}

// A few ranks leave room for the list beneath them, and the chosen table then stands higher.
function arrange() {
  if (manyRanks) return;
  $("groups").after($("finder"));
  $("detail").before($("groups"));
}

connect();
arrange();
drawSummary();
$("columns").append(makeRow(HEADERS, Object.entries(COLUMNS).map(sortButton), "th"));
drawLatency();
drawRanks();
drawList();
const opening = linkedTable() ?? data.tables[data.chosen];
if (opening) openTable(opening);
else choose(null);
rove(ranksBox, ".rank");
rove($("tables"), "tr");
$("measure").onchange = drawRanks;
$("search").oninput = drawList;
$("search").onkeydown = ({ key }) => {
  if (key !== "Enter" || !listed.length) return;
  openTable(listed[0]);
  $("detail").focus({ preventScroll: true });
};
focusOnSlash($("search"));
$("list").onscroll = ({ target }) => {
  const left = target.scrollHeight - target.scrollTop - target.clientHeight;
  if (left < 400) listUpTo($("tables").rows.length + PAGE_ROWS);
};
window.onhashchange = () => linkedTable() && openTable(linkedTable());
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if ($("search").value) search("");
  else choose(null);
});
