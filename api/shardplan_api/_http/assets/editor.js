// The editor: its line numbers, and the way back from a text that was replaced.

const LINE_PX = 19;
const PADDING_PX = 8;
const MOST_UNDONE = 20;
const editor = $("request");
// The texts for Undo and for Redo, and the one that was last put in.
const texts = { earlier: [], later: [], placed: "" };
let lineCount = 1;
let marks = { className: "", lines: new Set() };

// Only the numbers in sight exist, so a request of any length scrolls quickly.
function drawGutter() {
  const first = Math.floor(editor.scrollTop / LINE_PX);
  const count = Math.min(Math.ceil(editor.clientHeight / LINE_PX) + 1, lineCount - first);
  const numbers = Array.from({ length: count }, (_, at) => {
    const number = make("div", marks.lines.has(first + at + 1) ? marks.className : "", first + at + 1);
    number.style.top = `${PADDING_PX + first * LINE_PX - editor.scrollTop}px`;
    return number;
  });
  $("gutter").replaceChildren(...numbers);
}

// Colours these lines' numbers, and scrolls to the first.
function markLines(className, lines) {
  marks = { className, lines: new Set(lines) };
  if (lines.length) scrollToLine(lines[0]);
  drawGutter();
}

function scrollToLine(line) {
  editor.scrollTo(0, line * LINE_PX - editor.clientHeight / 2);
}

function goTo(line) {
  const lines = editor.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  scrollToLine(line);
}

function placeText(text) {
  editor.value = text;
  texts.placed = editor.value; // with the line ends that a textarea has
  editor.setSelectionRange(0, 0);
  editor.scrollTo(0, 0);
  markLines("", []);
  editor.dispatchEvent(new Event("input"));
}

function replaceText(text) {
  if (editor.value && editor.value !== text) texts.earlier = [...texts.earlier, editor.value].slice(-MOST_UNDONE);
  texts.later = [];
  placeText(text);
}

// As `replaceText`, and marks the lines that are new.
function changeText(text) {
  const old = new Set(editor.value.split("\n"));
  replaceText(text);
  markLines("changed", editor.value.split("\n").flatMap((line, at) => (old.has(line) ? [] : [at + 1])));
}

function stepThrough(from, to) {
  if (!from.length) return;
  to.push(editor.value);
  placeText(from.pop());
}

$("undo").onclick = () => stepThrough(texts.earlier, texts.later);
$("redo").onclick = () => stepThrough(texts.later, texts.earlier);
// The browser undoes typing, and cannot go back past a replaced text.
editor.addEventListener("keydown", (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "z";
  const step = $(event.shiftKey ? "redo" : "undo");
  if (!isUndo || step.disabled || editor.value !== texts.placed) return;
  event.preventDefault();
  step.click();
});
editor.addEventListener("input", () => {
  const lines = editor.value.split("\n").length;
  if (lines !== lineCount) marks.lines.clear();
  lineCount = lines;
  drawGutter();
  $("undo").disabled = !texts.earlier.length;
  $("redo").disabled = !texts.later.length;
});
editor.onscroll = drawGutter;
new ResizeObserver(drawGutter).observe(editor);
