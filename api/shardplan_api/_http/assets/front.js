// The front page's actions, and the draft that outlasts a reload.

const DRAFT = `shardplan ${location.pathname}`; // its key in the browser's storage
const MOST_STORED_CHARACTERS = 400e3; // for each of Undo and Redo
const nextPlanning = latestOnly();
const nextEdit = latestOnly();
const nextNaming = latestOnly();
const nextListing = latestOnly();
// The last plan that was shown: its id, its text, and the id of the one before it.
let last = null;

function note(text, className = "faint") {
  Object.assign($("note"), { textContent: text, className: `small ${className}`, hidden: !text });
}

// Shows a plan once `find` gives its record for `last`. Any planning under way is given up.
async function show(text, waiting, find) {
  const signal = nextPlanning();
  showResult(text, false, waiting);
  $("cancel").hidden = false;
  try {
    const found = await find(signal);
    showPlan(text, await ask(`web/plans/${found.id}`, { signal }), found.before);
    last = found;
    saveDraft();
  } catch (problem) {
    if (signal.aborted) return;
    if (problem.code === "no_plan") showRefusal(text, problem, useRemedy);
    else if (problem.code === "invalid_request") showErrors(text, problem.errors);
    else showResult(text, true, "There is no result", make("p", "", causeOf(problem)));
  }
  $("cancel").hidden = true;
  listRecent();
}

function planText(text) {
  show(text, "Planning…", async (signal) => {
    const { id } = await ask("v1/plans", { body: text, signal });
    // Planning one text twice keeps its comparison.
    return last?.id === id && last.text === text ? last : { id, text, before: last?.id };
  });
}

function plan() {
  planText(editor.value);
  $("result").scrollIntoView({ block: "nearest" });
}

// Such a text stands for another request once the topology's file changes.
const mayNameTopology = (text) => data.topologies.some((name) => text.includes(name));

function cancel() {
  nextPlanning();
  if (document.activeElement === $("cancel")) $("plan").focus();
  $("cancel").hidden = true;
  showResult(null, false, "Cancelled");
}

// Has the service make a change to the text. Resolves to its reply, unless it could not be used.
async function edit(change, what) {
  const signal = nextEdit();
  const text = editor.value;
  try {
    const reply = await ask("web/edit", { body: JSON.stringify({ text, ...change }), signal });
    if (editor.value === text) return reply;
    note(`${what}, since the text changed meanwhile.`, "alert");
  } catch (problem) {
    if (signal.aborted) return;
    if (problem.errors?.some(({ line }) => line)) {
      cancel();
      showErrors(text, problem.errors);
      note(`${what}, since the text has an error. ${causeOf(problem)}`, "alert");
    } else note(`${what}. ${causeOf(problem)}`, "alert");
  }
  showTopology();
}

async function useRemedy(remedy) {
  $("plan").focus({ preventScroll: true }); // the button that was pressed is about to go
  const reply = await edit({ remedy }, "The change was not made");
  if (!reply) return;
  changeText(reply.text);
  note(`Written into the request: ${printable(remedy.description)}.`);
  plan();
}

async function changeTopology(change) {
  const reply = await edit(change, "The topology was not changed");
  if (reply) changeText(reply.text);
}

async function readFile(file) {
  const content = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.slice(0, 2)] ?? "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(content);
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") };
}

async function openFiles(chosen) {
  const files = await Promise.all(chosen.map(readFile)).catch(() => null);
  if (!files) return note("Nothing was opened. A file must be text in UTF-8 or UTF-16.", "alert");
  const reply = await edit({ files }, "Nothing was opened");
  if (!reply) return;
  replaceText(reply.text);
  const kept = reply.kept.length ? ` Kept from the text that was here: ${reply.kept.join(", ")}.` : "";
  note(printable(`Opened ${files.map((file) => file.name).join(" and ")}.${kept}`));
}

async function openRequest(planId) {
  const before = editor.value;
  try {
    const { id, text } = await ask(`web/plans/${encodeURIComponent(planId)}/request`);
    if (editor.value !== before) return note("The plan's request was not opened, since the text changed meanwhile.", "alert");
    // The text that the plan was made from has the user's comments.
    const found = last?.id === id && !mayNameTopology(last.text) ? last : { id, text };
    replaceText(found.text);
    note(`This is the request of plan ${shortId(id)}.`);
    show(editor.value, "Loading…", () => found);
  } catch (problem) {
    note(`The plan's request was not opened. ${causeOf(problem)}`, "alert");
  }
}

async function listRecent() {
  const signal = nextListing();
  const title = make("div", "row", make("h2", "grow", "Recent plans"));
  try {
    const { plans, found } = await ask("web/plans?limit=5", { signal });
    title.append(link("small", `All ${counted(found, "plan")}`, "plans"));
    $("recent").replaceChildren(title, listingTable(plans));
    $("recent").hidden = !found;
  } catch (problem) {
    if (signal.aborted) return;
    $("recent").replaceChildren(title, failure("They could not be listed.", problem, listRecent));
    $("recent").hidden = false;
  }
}

function showExample() {
  $("example").selectedIndex = 1 + data.examples.findIndex(({ text }) => text === editor.value);
}

// The list shows the topology that the text names. Only the service can read a text as it will be planned.
async function showTopology() {
  const signal = nextNaming();
  const asking = mayNameTopology(editor.value) ? ask("web/topology", { body: editor.value, signal }) : null;
  const reply = await asking?.catch(() => null);
  if (signal.aborted) return;
  $("topology").selectedIndex = 1 + data.topologies.indexOf(reply?.name);
  $("write-out").hidden = !$("topology").selectedIndex;
}

// A tab keeps its own draft, and a new tab starts from the latest. Returns whether it was kept.
function saveDraft() {
  const text = editor.value;
  const kept = { earlier: nearest(texts.earlier, MOST_STORED_CHARACTERS), later: nearest(texts.later, MOST_STORED_CHARACTERS) };
  // Browsers store a few megabytes, so a long text goes without its history.
  return [{ text, texts: kept, last }, { text }].some((draft) => {
    try {
      const stored = JSON.stringify(draft);
      // Closing a tab that was not edited must not make its text the latest.
      if (sessionStorage[DRAFT] !== stored) sessionStorage[DRAFT] = localStorage[DRAFT] = stored;
      return true;
    } catch {
      return false;
    }
  });
}

function settle() {
  saveDraft();
  showTopology();
}

function readDraft() {
  try {
    return JSON.parse(sessionStorage[DRAFT] ?? localStorage[DRAFT]);
  } catch {
    return { text: "" };
  }
}

const draft = readDraft();
let settling;
$("example").append(new Option("Example…", ""), ...data.examples.map(({ title }, at) => new Option(title, at)));
$("example").onchange = ({ target }) => (target.value ? replaceText(data.examples[target.value].text) : showExample());
$("topology").append(new Option("Topology…", ""), ...data.topologies.map((name) => new Option(printable(name), name)));
$("topology").onchange = ({ target }) => (target.value ? changeTopology({ topology: target.value }) : showTopology());
$("write-out").onclick = async () => {
  await changeTopology({ write_out: true });
  editor.focus({ preventScroll: true }); // the button is about to go
};
$("topology").hidden = !data.topologies.length;
$("open").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  if (target.files.length) openFiles([...target.files]);
  target.value = "";
};
$("plan").onclick = plan;
$("cancel").onclick = cancel;
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("cancel").hidden) cancel();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.target.matches("a")) return;
  event.preventDefault();
  plan();
});
editor.addEventListener("input", ({ isTrusted }) => {
  note("");
  showExample();
  clearTimeout(settling);
  settling = setTimeout(settle, isTrusted ? 300 : 0); // Only typing is followed by more.
});
// If the text cannot be kept, the browser asks before leaving.
window.onbeforeunload = (event) => {
  if (!saveDraft() && editor.value) event.preventDefault();
};

Object.assign(texts, draft.texts);
placeText(draft.text);
last = draft.last ?? null;
const asked = new URLSearchParams(location.search).get("plan");
if (asked) {
  history.replaceState(null, "", location.pathname);
  openRequest(asked);
} else if (last && mayNameTopology(last.text)) planText(last.text);
else if (last) show(last.text, "Loading…", () => last);
listRecent();
