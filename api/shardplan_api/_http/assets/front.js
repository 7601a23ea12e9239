const LINE_PX = 19;
const PADDING_PX = 8;
const editor = $("request");
let lineCount = 1;
let wrongLines = new Set();

function link(className, text, href) {
  return Object.assign(make("a", className, text), { href });
}

function button(className, text, onclick) {
  return Object.assign(make("button", className, text), { onclick });
}

// Direction marks and other invisible characters in a name are spelt out, not obeyed.
function printable(text) {
  return text.replace(/(?!\n)\p{C}/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

// Only the numbers in sight exist, so a request of any length scrolls quickly.
function drawGutter() {
  const first = Math.floor(editor.scrollTop / LINE_PX);
  const count = Math.min(Math.ceil(editor.clientHeight / LINE_PX) + 1, lineCount - first);
  const numbers = Array.from({ length: count }, (_, at) => {
    const number = make("div", wrongLines.has(first + at + 1) ? "wrong" : "", first + at + 1);
    number.style.top = `${PADDING_PX + first * LINE_PX - editor.scrollTop}px`;
    return number;
  });
  $("gutter").replaceChildren(...numbers);
}

function edited() {
  const lines = editor.value.split("\n").length;
  if (lines !== lineCount) wrongLines = new Set();
  lineCount = lines;
  drawGutter();
}

// Unlike setting the value, inserting leaves a way back with Ctrl+Z.
function replaceText(text) {
  const focused = document.activeElement;
  editor.select();
  editor.focus();
  if (text.length > 20000 || !document.execCommand("insertText", false, text)) editor.value = text;
  editor.setSelectionRange(0, 0);
  editor.scrollTo(0, 0);
  focused.focus();
  wrongLines = new Set();
  edited();
}

function goTo(line) {
  const lines = editor.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  scrollToLine(line);
}

function scrollToLine(line) {
  editor.scrollTo(0, line * LINE_PX - editor.clientHeight / 2);
}

function showResult(failed, title, ...parts) {
  $("result").classList.toggle("failed", failed);
  $("result").replaceChildren(make("h2", "", title), ...parts);
  $("result").scrollIntoView({ block: "nearest" });
}

function showPlan(plan, remedy) {
  const gap = plan.latency_us / plan.lower_bound_us - 1;
  const above = gap < 0.001 ? "under 0.1%" : `${(100 * gap).toFixed(1)}%`;
  const bound = gap <= 0 ? "proved optimal" : `${above} above the bound`;
  const groups = plan.groups.map(({ sharding_type, device_group, shards }) => [
    chip(sharding_type), printable(device_group), whole(shards.length),
    bytes(shards.reduce((sum, shard) => sum + shard.bytes, 0)),
  ]);
  const open = link("control primary", "Open the plan", `plans/${plan.id}`);
  // The stored bytes: JavaScript would spell 1.0 as 1, and the plan would not match its id.
  const download = link("control", "Download", `v1/plans/${plan.id}`);
  download.download = `plan-${plan.id.slice(0, 12)}.json`;
  const changed = remedy && `With a change that the editor does not show: ${printable(remedy.description)}`;
  showResult(
    false, `Plan ${plan.id.slice(0, 12)}`,
    ...(changed ? [make("p", "", changed)] : []),
    make("p", "", make("span", "figure", duration(plan.latency_us)), make("span", "faint", ` a batch on ${plan.figures ?? "assumed"} figures, ${bound}`)),
    makeTable(["Sharding", "Group", ">Shards", ">Weights"], groups),
    make("div", "row", open, download),
  );
  open.focus();
  listRecent();
}

function showErrors(errors) {
  wrongLines = new Set(errors.map((error) => error.line));
  const items = errors.map(({ path, message, line }) => {
    const place = make("div", "row", make("code", "", printable(path)));
    if (line) place.prepend(button("place", `line ${line}`, () => goTo(line)));
    return make("li", "", place, make("p", "", printable(message)));
  });
  showResult(true, `The request has ${counted(errors.length, "error")}`, make("ul", "", ...items));
  const first = errors.find((error) => error.line);
  if (first) scrollToLine(first.line);
}

function showRefusal(refusal, text) {
  const some = (names) => printable(names.slice(0, 12).join(", ")) + (names.length > 12 ? ", …" : "");
  const faults = [["Tables", refusal.tables], ["Constraints", refusal.constraints]]
    .filter(([, names]) => names.length)
    .map(([caption, names]) => make("p", "", make("span", "faint", `${caption} at fault: `), some(names)));
  const sizes = [refusal.needed_bytes, refusal.available_bytes, refusal.shortfall_bytes].map(bytes);
  const remedies = refusal.remedies.map((remedy) => make(
    "li", "row", make("p", "grow", printable(remedy.description)),
    button("control", "Plan with this", () => submit(text, remedy)),
  ));
  showResult(
    true, refusal.proved ? "No plan exists" : "No plan was found, though one may exist",
    make("p", "", printable(refusal.reason)),
    ...faults,
    ...(refusal.shortfall_bytes ? [makeTable([">Needed", ">Available", ">Short by"], [sizes])] : []),
    ...(remedies.length ? [make("h3", "", "Each of these was tried and gives a plan"), make("ul", "", ...remedies)] : []),
  );
}

// Resolves to the reply, and rejects with its problem document.
async function ask(path, body) {
  let response;
  try {
    response = await fetch(path, body === undefined ? {} : { method: "POST", body });
  } catch {
    throw { detail: "The service cannot be reached. Check that it is running, and try again." };
  }
  const reply = await response.json().catch(() => {
    throw { detail: `The reply was cut short or is not the service's (HTTP ${response.status}).` };
  });
  if (!response.ok) throw reply;
  return reply;
}

async function remedied(text, remedy) {
  const request = await ask("filled", text);
  for (const { path, value } of remedy.patch) {
    const steps = path.split("/").slice(1).map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
    const last = steps.pop();
    const parent = steps.reduce((node, step) => node[step], request);
    // Plain assignment would take a table named __proto__ for the prototype.
    Object.defineProperty(parent, last, { value, enumerable: true, writable: true, configurable: true });
  }
  return JSON.stringify(request);
}

async function submit(text, remedy) {
  if ($("plan").ariaBusy) return;
  $("plan").ariaBusy = "true";
  wrongLines = new Set();
  showResult(false, "Planning…");
  try {
    showPlan(await ask("v1/plans", remedy ? await remedied(text, remedy) : text), remedy);
  } catch (problem) {
    if (problem.code === "no_plan") showRefusal(problem, text);
    else if (problem.code === "invalid_request") showErrors(problem.errors);
    else showResult(true, "It was not planned", make("p", "", printable(problem.detail ?? String(problem))));
  }
  $("plan").ariaBusy = null;
  drawGutter();
}

async function listRecent() {
  const { plans } = await ask("v1/plans?limit=8").catch(() => ({ plans: [] }));
  const when = (plan) => new Date(plan.created_at).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hour12: false });
  const rows = plans.map((plan) => [
    link("", make("code", "", plan.id.slice(0, 12)), `plans/${plan.id}`),
    when(plan), whole(plan.tables), whole(plan.ranks), duration(plan.latency_us),
  ]);
  const table = makeTable(["Plan", "Made", ">Tables", ">Ranks", ">Predicted"], rows);
  $("recent").replaceChildren(make("h2", "", "Recent plans"), table);
  $("recent").hidden = !plans.length;
}

async function readFile(file) {
  const content = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.slice(0, 2)] ?? "utf-8";
  return new TextDecoder(encoding, { fatal: true }).decode(content);
}

$("example").append(new Option("Pick an example…", ""), ...data.examples.map(({ title }, at) => new Option(title, at)));
$("example").onchange = ({ target }) => target.value && replaceText(data.examples[target.value].text);
$("open").onclick = () => $("files").click();
$("files").onchange = async ({ target }) => {
  try {
    replaceText((await Promise.all([...target.files].map(readFile))).join("\n"));
  } catch {
    showResult(true, "The file cannot be read", make("p", "", "It must be text in UTF-8 or UTF-16."));
  }
  target.value = "";
};
$("plan").onclick = () => submit(editor.value);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.target.matches("a")) return;
  event.preventDefault();
  submit(editor.value);
});
editor.oninput = edited;
editor.onscroll = window.onresize = drawGutter;
// Going back restores the editor's text only after scripts have run.
window.onpageshow = () => setTimeout(edited);
if (data.topologies.length) {
  $("hint").append(` "topology" may name one of: ${printable(data.topologies.join(", "))}.`);
}
listRecent();
