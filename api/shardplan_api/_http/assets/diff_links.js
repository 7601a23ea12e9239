const [beforeId, afterId] = data.ids.map(shortId);
$("title").replaceChildren("Plan ", link("", beforeId, `plans/${beforeId}`), " → ", link("", afterId, `plans/${afterId}`));
$("links").append(link("control", "Swap", `plans/${afterId}/diff/${beforeId}`));
