// Undo and Redo, for typing and for replaced texts alike. The browser's own forgets all that was
// typed when a script sets the text, and what was undone at the next key.

const PAUSE_MS = 1000;
const MOST_CHARACTERS = 30e6;
// The texts for Undo and for Redo, each with the nearest last. An edit discards none of them.
const texts = { earlier: [], later: [] };
let lastTyping = {};

// As many of the last texts as fit in so many characters.
function nearest(list, characters) {
  return list.slice(1 + list.findLastIndex((text) => (characters -= text.length) < 0));
}

function remember() {
  if (texts.earlier.at(-1) !== editor.value) texts.earlier = [...nearest(texts.earlier, MOST_CHARACTERS), editor.value];
}

function placeText(text, caret = 0) {
  lastTyping = {};
  editor.value = text;
  editor.setSelectionRange(caret, caret);
  editor.dispatchEvent(new Event("input"));
}

function replaceText(text) {
  if (editor.value !== text) remember();
  markLines("", []);
  placeText(text);
  editor.scrollTo(0, 0);
}

// As `replaceText`, and marks the lines that are new.
function changeText(text) {
  const old = new Set(lines);
  replaceText(text);
  markLines("changed", lines.flatMap((line, at) => (old.has(line) ? [] : [at + 1])));
}

function stepThrough(from, to) {
  while (from.at(-1) === editor.value) from.pop();
  if (!from.length) return showSteps();
  const text = from.pop();
  const [start, end] = sharedEnds(editor.value, text);
  to.push(editor.value);
  if (marks.className === "changed") markLines("", []);
  placeText(text, text.length - end);
  scrollToLine(text.slice(0, start).split("\n").length);
}

const undo = () => stepThrough(texts.earlier, texts.later);
const redo = () => stepThrough(texts.later, texts.earlier);

function showSteps() {
  $("undo").disabled = !texts.earlier.length;
  $("redo").disabled = !texts.later.length;
}

$("undo").onclick = undo;
$("redo").onclick = redo;
document.addEventListener("keydown", (event) => {
  const step = { z: event.shiftKey ? redo : undo, y: event.ctrlKey && redo }[event.key.toLowerCase()];
  if (!step || !(event.ctrlKey || event.metaKey) || event.altKey) return;
  event.preventDefault();
  step();
});
editor.addEventListener("beforeinput", (event) => {
  // The browser's menus have Undo and Redo too.
  const step = { historyUndo: undo, historyRedo: redo }[event.inputType];
  if (step) {
    event.preventDefault();
    return step();
  }
  // One step is a run of one kind of key, with no pause in it.
  const goesOn = event.inputType === lastTyping.inputType && event.timeStamp - lastTyping.timeStamp < PAUSE_MS;
  if (!goesOn || editor.selectionStart !== editor.selectionEnd) remember();
  lastTyping = event;
});
editor.addEventListener("input", showSteps);
