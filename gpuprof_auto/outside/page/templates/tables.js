function showRows(block) {
  const table = block.querySelector("table");
  const more = block.querySelector(".more");
  const sought = block.querySelector("input")?.value.trim().toLowerCase() ?? "";
  const rows = [...table.tBodies[0].rows];
  const found = rows.filter((row) => row.textContent.toLowerCase().includes(sought));
  const showsAll = sought || more?.ariaExpanded === "true";
  const shown = new Set(showsAll ? found : found.slice(0, table.dataset.firstRows));
  for (const row of rows) row.hidden = !shown.has(row);
  block.querySelector("[role=status]").textContent = sought ? `${found.length} of ${rows.length} match` : "";
  if (!more) return;
  more.hidden = Boolean(sought);
  more.textContent = showsAll ? "Show fewer" : `Show all ${rows.length.toLocaleString("en")}`;
}

function sortBy(header) {
  const order = header.ariaSort === "descending" ? 1 : -1;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = order > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const compare = header.classList.contains("text")
    ? (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true })
    : (a, b) => (a.dataset.value ?? 0) - (b.dataset.value ?? 0);
  const cell = (row) => row.cells[header.cellIndex];
  body.append(...[...body.rows].sort((a, b) => order * compare(cell(a), cell(b))));
}

for (const table of document.querySelectorAll("table")) {
  const block = table.closest(".block");
  block.addEventListener("input", () => showRows(block));
  block.addEventListener("click", ({ target }) => {
    if (target.matches("th button")) sortBy(target.parentNode);
    else if (target.matches(".more")) target.ariaExpanded = target.ariaExpanded !== "true";
    else return;
    showRows(block);
  });
}
