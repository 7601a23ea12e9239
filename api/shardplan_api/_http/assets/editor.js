// The editor: its line numbers, and the marks on them.

const LINE_PX = 19;
const PADDING_PX = 8;
const editor = $("request");
let lines = [""];
// Each marked line's number, which follows that line through edits. It is null once the line is gone.
let marks = { className: "", numbers: [] };

// Only the numbers in sight exist, so a request of any length scrolls quickly.
function drawGutter() {
  const first = Math.floor(editor.scrollTop / LINE_PX);
  const count = Math.min(Math.ceil(editor.clientHeight / LINE_PX) + 1, lines.length - first);
  const marked = new Set(marks.numbers);
  const numbers = Array.from({ length: count }, (_, at) => {
    const number = make("div", marked.has(first + at + 1) ? marks.className : "", first + at + 1);
    number.style.top = `${PADDING_PX + first * LINE_PX - editor.scrollTop}px`;
    return number;
  });
  $("gutter").replaceChildren(...numbers);
}

// Colours these lines' numbers, and scrolls to the first.
function markLines(className, numbers) {
  marks = { className, numbers };
  if (numbers[0]) scrollToLine(numbers[0]);
  drawGutter();
}

// How many items two lists, or two texts, share at their starts, and then at their ends.
function sharedEnds(old, next) {
  const most = Math.min(old.length, next.length);
  let [start, end] = [0, 0];
  while (start < most && old[start] === next[start]) start++;
  while (start + end < most && old.at(-1 - end) === next.at(-1 - end)) end++;
  return [start, end];
}

function moveMarks(old) {
  const [start, end] = sharedEnds(old, lines);
  const moved = (number) => {
    if (number > old.length - end) return number + lines.length - old.length;
    // Among the lines that changed, only the first is known to be the one that it was.
    return number <= start || (number === start + 1 && number <= lines.length - end) ? number : null;
  };
  marks.numbers = marks.numbers.map((number) => number && moved(number));
}

function scrollToLine(line) {
  editor.scrollTo(0, line * LINE_PX - editor.clientHeight / 2);
}

function goTo(line) {
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  scrollToLine(line);
}

editor.addEventListener("input", () => {
  const old = lines;
  lines = editor.value.split("\n");
  moveMarks(old);
  drawGutter();
});
editor.onscroll = drawGutter;
new ResizeObserver(drawGutter).observe(editor);
