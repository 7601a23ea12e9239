$("title").textContent = document.title;
$("detail").textContent = printable(data.detail);
$("ways").append(link("control primary", "Go to the front page", ""), link("control", "Search the plans", "plans"));
