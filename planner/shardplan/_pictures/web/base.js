"use strict";
// Everything reaches the page as a text node or an attribute's value, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const chip = (type) => make("span", `chip ${type}`, type);
const button = (className, text, onclick) => Object.assign(make("button", className, text), { onclick });
// Lines break between words only, so that a range such as 0-15 stays whole.
const unbroken = (text) => make("span", "", ...text.split(/( )/).map((word) => (word === " " ? word : make("span", "word", word))));

// One of a plan's headlines. In its detail, a command and a figure with its unit stay whole.
function headline([caption, figure, detail]) {
  const kept = (text) => (text[0] === "`" ? make("code", "word", text.slice(1, -1)) : make("span", "word", text));
  const words = detail.split(/(`shardplan \w+`|[\d.,]+ (?:[µm]s|\wiB))/).map((text, at) => (at % 2 ? kept(text) : text));
  return make("div", "", make("dt", "faint small", caption), make("dd", "figure", figure), make("dd", "faint small", ...words));
}

// A header that starts with ">" heads a column of numbers.
function makeRow(headers, cells, tag = "td") {
  const cell = (content, at) => make(tag, headers[at][0] === ">" ? "number" : "", content);
  return make("tr", "", ...cells.map(cell));
}

function makeTable(headers, rows) {
  const head = makeRow(headers, headers.map((header) => header.replace(">", "")), "th");
  const body = make("tbody", "", ...rows.map((row) => makeRow(headers, row)));
  return make("div", "scroll", make("table", "", make("thead", "", head), body));
}

const wholeNumbers = new Intl.NumberFormat("en-US");
const whole = (number) => wholeNumbers.format(number);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function bytes(count) {
  const units = ["KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = units.findLastIndex((_, at) => count >= 1024 ** (at + 1));
  return power < 0 ? `${count} B` : `${(count / 1024 ** (power + 1)).toFixed(2)} ${units[power]}`;
}

function duration(us) {
  const [value, unit] = us >= 999.5 ? [us / 1000, "ms"] : [us, "µs"];
  return `${value.toFixed(value >= 99.95 || !value ? 0 : value >= 9.995 ? 1 : 2)} ${unit}`;
}

function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return share >= 0.995 && share < 1 - 1e-11 ? ">99%" : `${Math.round(100 * share)}%`;
}

// The key / goes to a search box, and selects its text to be typed over. Within that text it is a letter.
function focusOnSlash(box) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target === box && box.selectionStart > 0;
    if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    box.scrollIntoView({ block: "nearest" });
    box.focus();
    box.select();
  });
}
