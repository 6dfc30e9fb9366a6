// Named one by one, since Plotly's own choice includes a button that uploads the chart.
const modeBarButtons = [["toImage"], ["zoom2d", "pan2d"], ["zoomIn2d", "zoomOut2d", "resetScale2d"]];

document.querySelectorAll(".chart").forEach((element, index) => {
  const [, data, layout] = charts[index];
  if (layout.height) element.style.height = `${layout.height}px`;
  const common = { margin: { t: 30, r: 10, b: 45, l: 60 }, hoverlabel: { namelength: -1 }, showlegend: true };
  Plotly.newPlot(element, data, { ...common, ...layout }, { responsive: true, displaylogo: false, modeBarButtons });
});

function sortBy(header) {
  const order = header.ariaSort === "descending" ? 1 : -1;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = order > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const compare = header.classList.contains("text")
    ? (a, b) => a.textContent.localeCompare(b.textContent)
    : (a, b) => a.dataset.value - b.dataset.value;
  const cell = (row) => row.cells[header.cellIndex];
  body.append(...[...body.rows].sort((a, b) => order * compare(cell(a), cell(b))));
}

for (const header of document.querySelectorAll("th")) header.addEventListener("click", () => sortBy(header));
