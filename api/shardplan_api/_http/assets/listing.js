// Stored plans as the rows of a table, on the front page and in the list of all of them.

function listingRow(plan, tick) {
  const { model, modules = [], size, longest = [], topology, groups = [], samples_per_s: rate, figures } = plan.fields ?? {};
  const cell = (className, main, aside) => make("td", className, make("span", "", main), " ", make("span", "faint small", aside ?? ""));
  const stored = new Date(1000 * plan.created_at);
  const when = stored.getFullYear() === new Date().getFullYear() ? { hour: "2-digit", minute: "2-digit", hourCycle: "h23" } : { year: "numeric" };
  const made = stored.toLocaleString([], { month: "short", day: "numeric", ...when });
  const more = plan.tables > longest.length && longest.length ? ", …" : "";
  const tables = `${modules.join(", ")}${modules.length ? ": " : ""}${longest.join(", ")}${more}`;
  const sameModel = Object.assign(link("", model, `plans?search=model+${model}`), { title: "List this model's plans" });
  const named = model ? [make("span", "word", "model ", sameModel), " · "] : [];
  return make(
    "tr", "",
    ...(tick ? [make("td", "tick", tick(plan))] : []),
    cell("plan", link("", make("code", "word", shortId(plan.id)), `plans/${shortId(plan.id)}`), made),
    cell("model", make("span", "", ...named, size?.join(" · ") ?? counted(plan.tables, "table")), tables),
    cell("", topology ?? counted(plan.ranks, "rank"), make("span", "", ...groups.map((group) => make("span", "group", group)))),
    cell("number latency", duration(plan.latency_us), figures),
    cell("number rate", rate ? whole(Math.round(rate)) : "", rate && "samples a second"),
  );
}

// `tick`, if given, makes each plan's checkbox.
function listingTable(plans, tick) {
  const table = makeTable([...(tick ? [" "] : []), "Plan", "Model", "Topology", ">Latency", ">Throughput"], []);
  table.querySelector("tbody").append(...plans.map((plan) => listingRow(plan, tick)));
  table.classList.add("listing");
  return table;
}
