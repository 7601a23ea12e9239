// What every served page has: the navigation, and the way to ask the service.

// Every path here is from the service's front page.
const link = (className, text, path) => Object.assign(make("a", className, text), { href: data.root + path });
const shortId = (id) => id.slice(0, 12);

// Direction marks and other invisible characters in a name are spelt out, not obeyed.
function printable(text) {
  return text.replace(/(?!\n)\p{C}/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

// The stored bytes: JavaScript would spell 1.0 as 1, and the file would not match its id.
function downloadLink(id, kind = "plan") {
  return Object.assign(link("control", "Download", `v1/${kind}s/${id}`), { download: `${kind}-${shortId(id)}.json` });
}

// Resolves to the reply, and rejects with its problem document. With a body, it posts.
async function ask(path, { body, signal, headers } = {}) {
  // This header keeps the browser's own password box away.
  headers = { "X-Requested-With": "fetch", ...headers };
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(data.root + path, { method, body, signal, headers }).catch(() => {
    throw { detail: "The service cannot be reached. Check that it is running, and try again." };
  });
  if (response.status === 204) return null;
  if (response.status === 401) throw { code: "unauthorized", detail: "You are signed out. Reload the page to sign in." };
  const reply = await response.json().catch(() => {
    throw { detail: `The reply was cut short or is not the service's (HTTP ${response.status}).` };
  });
  if (!response.ok) throw reply;
  return reply;
}

const causeOf = (problem) => printable(problem.detail ?? String(problem));

function failure(what, problem, retry) {
  const text = make("p", "alert", `${what} ${causeOf(problem)} `, button("textual", "Try again", retry));
  return Object.assign(text, { role: "alert" });
}

// Gives a signal for each new piece of work, and aborts the one before: only the latest may show.
function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

async function signOut({ target }) {
  try {
    await ask("sign-out", { body: "" });
    location.assign(data.root);
  } catch {
    target.textContent = "Sign out failed; try again";
  }
}

$("site").append(link("brand", "shardplan", ""));
for (const [text, path] of [["New plan", ""], ["Plans", "plans"], ["HTTP API", "docs"]]) {
  const item = $("site").appendChild(link("", text, path));
  if ([item.pathname, `${item.pathname}/`].includes(location.pathname)) item.ariaCurrent = "page";
}
if (data.signedIn) $("site").append(button("", "Sign out", signOut));
// Some browsers keep a whole page for Back, whatever its headers say. The session may be over by then.
if (data.signedIn) {
  window.onpagehide = () => (document.body.hidden = true);
  window.onpageshow = ({ persisted }) => persisted && location.reload();
}
