"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Categories: hovering or focusing previews one, and clicking keeps it.
let chosen = null;

function show(group) {
  for (const fill of all(".fill")) {
    fill.classList.toggle("faded", group !== null && !fill.classList.contains(`g${group}`));
  }
  for (const table of all("table.holdings")) {
    // The table keeps its height, or the page would move under the pointer.
    const box = table.parentElement;
    if (group === null) box.style.minHeight = "";
    else box.style.minHeight ||= `${box.offsetHeight}px`;
    for (const row of table.tBodies[0].rows) row.hidden = group !== null && row.dataset.ofGroup !== group;
  }
}

function choose(group) {
  chosen = group;
  for (const key of all(".legend button")) key.setAttribute("aria-pressed", key.dataset.group === chosen);
  show(chosen);
}

for (const target of all("[data-group]")) {
  const group = target.dataset.group;
  target.addEventListener("pointerenter", (event) => event.pointerType === "touch" || show(group));
  target.addEventListener("pointerleave", () => show(chosen));
  target.addEventListener("focus", () => show(group));
  target.addEventListener("blur", () => show(chosen));
  target.addEventListener("click", () => choose(chosen === group ? null : group));
}
document.addEventListener("keydown", (event) => event.key === "Escape" && choose(null));

// Sorting: figures start with the largest, and text with A.
for (const header of all("table.holdings thead th")) {
  header.querySelector("button").addEventListener("click", () => {
    const numeric = header.classList.contains("number");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const compare = (first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
      if (numeric) return a.dataset.value - b.dataset.value;
      const [left, right] = [a, b].map((cell) => (cell.querySelector("code") ?? cell).textContent);
      return left.localeCompare(right, "en", { numeric: true });
    };
    const body = header.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
  });
}

for (const button of all(".zoom button")) {
  button.addEventListener("click", () => {
    const { style } = button.closest("section");
    style.setProperty("--start", button.dataset.start);
    style.setProperty("--width", button.dataset.width);
    for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
  });
}
