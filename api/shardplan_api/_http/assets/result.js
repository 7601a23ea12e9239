// The result's card: a plan with what it changed, a request's errors, or a refusal.

// The text that the card is about, or null while it is about none.
let resultText = null;
// The card's errors that have a line, in the order of their marks: that line, and the link to it.
let faults = [];

function markStale() {
  const stale = resultText !== null && resultText !== editor.value;
  $("result").classList.toggle("stale", stale);
  $("stale").hidden = !stale;
  if (faults.length && !stale) marks = { className: "wrong", numbers: faults.map(({ line }) => line) };
  faults.forEach(({ link }, at) => {
    const line = marks.className === "wrong" && marks.numbers[at];
    Object.assign(link, { textContent: `line ${line}`, hidden: !line, onclick: () => goTo(line) });
  });
  drawGutter();
}

// It never takes the keyboard, since the user may be typing.
function showResult(text, failed, title, ...parts) {
  resultText = text;
  faults = [];
  if (marks.className === "wrong") markLines("", []);
  $("result").classList.toggle("failed", failed);
  $("outcome").replaceChildren(make("h2", "", title), ...parts);
  markStale();
}

// `before` is the id of the plan that was shown last, if any.
function showPlan(text, summary, before) {
  const { id, size, headlines, groupHeaders, groups } = summary;
  const changes = Object.assign(make("div", "stack"), { id: "changed", hidden: !before });
  const kept = ["Latency", "Throughput", "Figures", "Bound", "Bottleneck"];
  const rows = groups.map(([type, ...cells]) => [chip(type), ...cells]);
  const columns = (cells) => cells.filter((_, at) => ![">Shards", ">Ranks"].includes(groupHeaders[at]));
  const table = makeTable(columns(groupHeaders), rows.map(columns));
  showResult(
    text, false, make("span", "", `Plan ${shortId(id)} `, make("span", "size faint small", size.join(" · "))),
    make("dl", "headlines", ...headlines.filter(([caption]) => kept.includes(caption)).map(headline)),
    // Folded where there is a comparison, so that it is in sight.
    Object.assign(make("details", "", make("summary", "faint small", "Shards by type and group"), table), { open: !before }),
    make("div", "row fresh", link("control primary", "Open the plan", `plans/${shortId(id)}`), downloadLink(id)),
    changes,
  );
  if (before === id) changes.append(make("p", "", "This is the same plan as the last one."));
  else if (before) fillChanges(changes, shortId(before), shortId(id));
}

async function fillChanges(box, before, after) {
  const path = `plans/${before}/diff/${after}`;
  const title = make("div", "row", make("h3", "grow", `Changes from plan ${before}`), link("small", "Compare in full", path));
  box.replaceChildren(title, make("p", "faint", "Comparing…"));
  try {
    const changes = await ask(`web/${path}`);
    const moves = changes.tables.length ? [movesTable(changes, 5)] : [];
    box.replaceChildren(title, make("p", "", changes.summary), totalsTable(changes), ...moves);
  } catch (problem) {
    box.replaceChildren(title, failure("They could not be loaded.", problem, () => fillChanges(box, before, after)));
  }
}

function showErrors(text, errors) {
  const linked = errors.map((error) => ({ ...error, link: Object.assign(make("button", "textual"), { hidden: true }) }));
  linked.sort((a, b) => a.line - b.line);
  const items = linked.map(({ path, message, link }) => make(
    "li", "", make("div", "row", link, make("code", "", printable(path))), make("p", "", printable(message)),
  ));
  const cut = errors.length >= data.mostErrors;
  const more = `Checking stops at ${data.mostErrors}, so there may be more. Mend these and plan again.`;
  showResult(
    text, true, `The request has ${cut ? "at least " : ""}${counted(errors.length, "error")}`,
    ...(cut ? [make("p", "faint", more)] : []),
    make("ul", "", ...items),
  );
  faults = linked.filter(({ line }) => line);
  markStale();
  if (faults.length && text === editor.value) scrollToLine(faults[0].line);
}

function showRefusal(text, refusal, useRemedy) {
  const some = (names) => printable(names.slice(0, 12).join(", ")) + (names.length > 12 ? ", …" : "");
  const atFault = [["Tables", refusal.tables], ["Constraints", refusal.constraints]]
    .filter(([, names]) => names.length)
    .map(([caption, names]) => make("p", "", make("span", "faint", `${caption} at fault: `), some(names)));
  const sizes = [refusal.needed_bytes, refusal.available_bytes, refusal.shortfall_bytes].map(bytes);
  const remedies = refusal.remedies.map((remedy) => make(
    "li", "row", make("p", "grow", printable(remedy.description)),
    button("control fresh", "Plan with this", () => useRemedy(remedy)),
  ));
  showResult(
    text, true, refusal.proved ? "No plan exists" : "No plan was found, though one may exist",
    make("p", "", printable(refusal.reason)),
    ...atFault,
    ...(refusal.shortfall_bytes ? [makeTable([">Needed", ">Available", ">Short by"], [sizes])] : []),
    ...(remedies.length ? [make("h3", "", "Each of these was tried and gives a plan"), make("ul", "", ...remedies)] : []),
  );
}

$("restore").onclick = () => replaceText(resultText);
editor.addEventListener("input", markStale);
