// The list of all plans. Its address holds the search, the page and the plans that are ticked.

const PAGE_PLANS = 25;
const address = new URLSearchParams(location.search);
const nextLoad = latestOnly();
let page = Math.max(1, parseInt(address.get("page")) || 1);
// The ticked plans' short ids. They are compared in this order, in which they were ticked.
let ticked = address.getAll("with").filter((id) => /^[0-9a-f]{12}$/.test(id)).slice(0, 2);

function writeAddress() {
  const fields = [["search", $("query").value], ["page", page > 1 && page], ...ticked.map((id) => ["with", id])];
  const query = String(new URLSearchParams(fields.filter(([, value]) => value)));
  history.replaceState(null, "", query ? `?${query}` : location.pathname);
}

function drawTicked() {
  for (const box of $("found").querySelectorAll("input")) box.checked = ticked.includes(box.value);
  const [before, after] = ticked;
  const text = after ? `${before} → ${after}` : before ? `Tick a plan to compare with ${before}.` : "Tick two plans to compare them.";
  const compare = after ? link("control primary", "Compare", `plans/${before}/diff/${after}`) : Object.assign(button("control", "Compare"), { disabled: true });
  const clear = button("textual", "Clear", () => tick([]));
  $("comparing").replaceChildren(compare, make("p", "faint", text), ...(before ? [clear] : []));
}

function tick(ids) {
  ticked = ids;
  writeAddress();
  drawTicked();
}

// A third tick replaces the second, so that one plan can be held against several.
function checkbox(plan) {
  const id = shortId(plan.id);
  const onchange = () => tick(ticked.includes(id) ? ticked.filter((other) => other !== id) : [...ticked.slice(0, 1), id]);
  return Object.assign(make("input"), { type: "checkbox", value: id, ariaLabel: `Compare ${id}`, onchange });
}

function drawListing({ plans, found, undescribed }, skip) {
  const nothing = $("query").value.trim() ? "No plan has all these words. End a word with * to find all that start so." : "No plan is stored yet.";
  const unread = `A search does not yet cover ${counted(undescribed, "plan")} from an earlier version.`;
  $("found").replaceChildren(
    ...(undescribed ? [make("p", "notice", unread)] : []),
    plans.length ? listingTable(plans, checkbox) : make("p", "", nothing),
  );
  $("count").textContent = plans.length ? `${whole(skip + 1)}-${whole(skip + plans.length)} of ${whole(found)}` : "";
  $("newer").disabled = !skip;
  $("older").disabled = skip + plans.length >= found;
  drawTicked();
}

async function load(toPage, undescribedBefore = Infinity) {
  const signal = nextLoad();
  const skip = (toPage - 1) * PAGE_PLANS;
  page = toPage;
  writeAddress();
  try {
    const query = new URLSearchParams({ search: $("query").value, skip, limit: PAGE_PLANS });
    const listing = await ask(`web/plans?${query}`, { signal });
    if (skip && skip >= listing.found) return load(Math.ceil(listing.found / PAGE_PLANS) || 1);
    drawListing(listing, skip);
    // Each listing describes some more of the older plans.
    if (listing.undescribed && listing.undescribed < undescribedBefore) load(page, listing.undescribed);
    return listing;
  } catch (problem) {
    if (signal.aborted) return;
    $("found").replaceChildren(failure("The plans could not be listed.", problem, () => load(page)));
    $("count").textContent = "";
  }
}

let typing;
$("query").value = address.get("search") ?? "";
$("query").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(load, 150, 1);
};
$("query").onkeydown = async ({ key }) => {
  if (key !== "Enter") return;
  clearTimeout(typing);
  const listing = await load(1);
  if (listing?.found === 1) $("found").querySelector("a").click();
};
focusOnSlash($("query"));
$("newer").onclick = () => load(page - 1);
$("older").onclick = () => load(page + 1);
drawTicked();
load(page);
