$("links").append(link("control", "Open its plan", `plans/${shortId(data.plan)}`), downloadLink(data.id, "fleet"));
