// The parts of the difference between two plans. Each takes the data of `changes_page`.

// What `draw` makes of the first `most` items, and a button for the rest.
function theFirst(most, items, draw) {
  const box = make("div", "stack changes", draw(items.slice(0, most)));
  const all = () => box.replaceChildren(draw(items));
  if (items.length > most) box.append(button("control small", `Show all ${whole(items.length)}`, all));
  return box;
}

function totalsTable({ totals }) {
  const good = { Latency: "-", Throughput: "+" };
  const cells = ([caption, before, after, change]) => {
    const judged = good[caption] && /^[-+]/.test(change);
    const tone = judged ? (change[0] === good[caption] ? "better" : "worse") : "";
    const name = make("span", caption[0] === " " ? "part" : "", caption.trim());
    const pieces = change.split(/( )(?=\()/).map((piece) => make("span", piece === " " ? "" : "word", piece));
    return [name, make("span", "word", before), make("span", "word", after), make("span", tone, ...pieces)];
  };
  return make("div", "changes totals", makeTable([" ", ">Before", ">After", ">Change"], totals.map(cells)));
}

function movesTable({ tables }, most) {
  const place = ([type, ranks]) => make("span", type ? "" : "faint", ...(type ? [chip(type), " "] : []), unbroken(ranks));
  const cells = ([name, before, after, toCopy]) => [make("span", "table", name), place(before), place(after), toCopy];
  return theFirst(most, tables, (some) => makeTable(["Table", "From", "To", ">To copy"], some.map(cells)));
}

function requestList({ request }, most) {
  const value = (tag, text) => (text ? make(tag, "", text) : make("span", "faint", "none"));
  const item = ([field, before, after]) => make(
    "div", "field", make("code", "", field), make("p", "", value("del", before), " → ", value("ins", after)),
  );
  return theFirst(most, request, (some) => make("div", "", ...some.map(item)));
}

function ranksTable({ ranks }, most) {
  return theFirst(most, ranks, (some) => makeTable(["Rank", ">Memory", ">Full", ">Time"], some));
}
