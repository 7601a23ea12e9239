// This page stands at the address that was asked for, so signing in ends with a reload.

async function signIn(token) {
  const wrong = "That is not this service's token.";
  if (/[^ -~]/.test(token)) return `${wrong} It has a character that no token has.`;
  try {
    await ask("sign-in", { body: "", headers: { Authorization: `Bearer ${token}` } });
  } catch (problem) {
    return problem.code === "unauthorized" ? wrong : causeOf(problem);
  }
  const refused = "The token is right, but the browser did not keep the cookie. Allow cookies for this site.";
  return ask("v1/topologies").then(() => location.reload(), () => refused);
}

$("site").hidden = true;
$("form").onsubmit = async (event) => {
  event.preventDefault();
  $("fault").hidden = true;
  const fault = await signIn($("token").value.trim());
  if (!fault) return;
  Object.assign($("fault"), { textContent: fault, hidden: false });
  $("token").select();
};
