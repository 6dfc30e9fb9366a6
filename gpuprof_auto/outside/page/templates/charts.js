const UNITS = [[1000, "s"], [1, "ms"], [0.001, "µs"]];
const MINOR_TICKS = [[1.5, [1, 2, 3, 5]], [3, [1, 2, 5]], [Infinity, [1]]]; // by the decades in view

const AXIS = { ticks: "outside", ticklen: 4, zeroline: false, automargin: true };

const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly cannot read CSS variables.
function withColours(value) {
  return JSON.parse(JSON.stringify(value), (key, own) => {
    if (key === "colorscale") return own.map(([at, name]) => [at, colourOf(name)]);
    if (key === "color") return Array.isArray(own) ? own.map(colourOf) : colourOf(own);
    return own;
  });
}

function evenTicks(low, high, most) {
  const least = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((times) => times * power >= least);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

// Plotly's own have one unit, and on a log axis they vanish between two powers of ten.
function ticksOf({ range: [low, high], type }, most) {
  if (type !== "log") return evenTicks(low, high, most);
  if (high - low < 0.9) return evenTicks(10 ** low, 10 ** high, most);
  const [, minor] = MINOR_TICKS.find(([decades]) => ((high - low) * 8) / most < decades);
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) ticks.push(...minor.map((n) => n * 10 ** power));
  return ticks.filter((ms) => ms >= 10 ** low && ms <= 10 ** high);
}

function inUnits(ms) {
  const [size, unit] = UNITS.find(([size]) => Math.abs(ms) >= size * 0.999999) ?? UNITS.at(-1);
  return ms ? `${(ms / size).toLocaleString("en", { maximumSignificantDigits: 10 })} ${unit}` : "0";
}

function writeTicks(plot, chart) {
  const update = {};
  for (const name of chart.duration_axes) {
    const ticks = ticksOf(plot.layout[name], name === "xaxis" ? Math.max(plot.clientWidth / 90, 5) : 8);
    if (String(ticks) === String(plot.layout[name].tickvals)) continue;
    update[`${name}.tickvals`] = ticks;
    update[`${name}.ticktext`] = ticks.map(inUnits);
  }
  if (Object.keys(update).length) return Plotly.relayout(plot, update);
}

async function draw(plot, chart) {
  const layout = withColours({ height: 260, ...chart.layout });
  const line = colourOf("line");
  for (const name of ["xaxis", "yaxis", "yaxis2"].filter((name) => layout[name])) {
    layout[name] = { gridcolor: line, linecolor: line, tickcolor: line, ...AXIS, ...layout[name] };
    if (layout[name].title) layout[name].title = { standoff: 10, font: { size: 12 }, ...layout[name].title };
  }
  Object.assign(layout, {
    font: { family: getComputedStyle(plot).fontFamily, size: 12, color: colourOf("muted") },
    hoverlabel: { bgcolor: colourOf("paper"), bordercolor: colourOf("muted"), font: { color: colourOf("ink") } },
    paper_bgcolor: colourOf("paper"),
    plot_bgcolor: colourOf("paper"),
    margin: { t: 8, r: 24, b: 36, l: 64 },
    hovermode: "closest",
    showlegend: false,
  });
  plot.style.height = `${layout.height}px`;
  const data = withColours(chart.data).map((trace) => ({ hoverinfo: "text", ...trace }));
  // Plotly's own toolbar covers data, takes no keys, and has a button that uploads the chart.
  await Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false, showTips: false });
  plot.on("plotly_relayout", () => writeTicks(plot, chart));
  await writeTicks(plot, chart);
}

// Times are local and have no zone. Taking them for UTC both ways leaves them as they are.
function asNumber(place) {
  if (typeof place === "number") return place;
  const [day, time = "00:00"] = place.split(" ");
  return Date.parse(`${day}T${time.padEnd(3, ":").padEnd(5, "0")}Z`);
}

function setRange(plot, middle, span, more = {}) {
  const range = [middle - span / 2, middle + span / 2];
  const asTime = (ms) => new Date(ms).toISOString().slice(0, -1).replace("T", " ");
  const isDate = plot.layout.xaxis.type === "date";
  return Plotly.relayout(plot, { "xaxis.range": isDate ? range.map(asTime) : range, ...more });
}

function move(plot, shift, scale) {
  const [low, high] = plot.layout.xaxis.range.map(asNumber);
  return setRange(plot, (low + high) / 2 + shift * (high - low), scale * (high - low));
}

async function zoomTo(plot, chart, [x0, x1]) {
  await draw(plot, chart);
  const [low, high] = [x0, x1].map(asNumber);
  const band = { type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, opacity: 0.2, fillcolor: colourOf("lost") };
  const shapes = [...(plot.layout.shapes ?? []), { ...band, line: { width: 1, color: colourOf("lost") } }];
  return setRange(plot, (low + high) / 2, Math.max(chart.least_span, 1.6 * (high - low)), { shapes });
}

const ACTIONS = {
  earlier: (plot) => move(plot, -0.3, 1),
  later: (plot) => move(plot, 0.3, 1),
  closer: (plot) => move(plot, 0, 0.5),
  wider: (plot) => move(plot, 0, 2),
  reset: draw,
  save: (plot, chart) => Plotly.downloadImage(plot, { filename: chart.id, width: plot.clientWidth }),
};

const plotOf = (id) => document.getElementById(id).querySelector(".chart");
const drawAll = () => Object.values(charts).forEach((chart) => draw(plotOf(chart.id), chart));

document.addEventListener("click", ({ target }) => {
  if (target.dataset.zoom) {
    const id = target.hash.slice(1);
    zoomTo(plotOf(id), charts[id], JSON.parse(target.dataset.zoom));
  } else if (target.dataset.action) {
    const { id } = target.closest(".block");
    ACTIONS[target.dataset.action](plotOf(id), charts[id]);
  }
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
