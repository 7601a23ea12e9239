$("links").append(
  link("control", "Edit request", `?plan=${shortId(data.id)}`),
  link("control", "Compare", `plans?with=${shortId(data.id)}`),
  downloadLink(data.id),
);
