// The page of the difference between two plans.

function section(title, rows, table, nothing) {
  const content = rows.length ? table(data, 20) : make("p", "faint", nothing);
  return Object.assign(make("section", "card stack", make("h2", "", title), content), { ariaLabel: title });
}

$("title").textContent = document.title;
$("summary").textContent = data.summary;
$("changes").append(
  make(
    "div", "stack",
    section("Totals", data.totals, totalsTable),
    section("The request", data.request, requestList, "The two requests are the same."),
  ),
  make(
    "div", "stack",
    section("Tables", data.tables, movesTable, "Every table is where it was."),
    section("Ranks", data.ranks, ranksTable, "Every rank has the load that it had."),
  ),
);
