// Draws the charts in the page's colours. Those over time share one range.
const dark = matchMedia("(prefers-color-scheme: dark)");
const theme = getComputedStyle(document.documentElement);
const redraws = [];
let timeRange = null;
let isChosen = () => true;

// A figure names its colours, as in "--decode", and the style sheet gives their values.
function withColours(key, value) {
  if (!/color$/.test(key)) return value;
  const colour = (name) => (String(name).startsWith("--") ? theme.getPropertyValue(name).trim() : name);
  return Array.isArray(value) ? value.map(colour) : colour(value);
}

function filtered(trace) {
  if (!trace.facets) return trace;
  const chosen = (values) => values.filter((_, n) => isChosen(trace.facets[n]));
  return { ...trace, x: chosen(trace.x), y: chosen(trace.y), hovertext: chosen(trace.hovertext) };
}

function onClick(section, point) {
  const command = section.querySelector(".command");
  if (point.customdata) Object.assign(command, { hidden: false, textContent: point.customdata });
  const chart = section.querySelector(".plot").id;
  const replica = `${point.data.name} ${section.querySelector("select")?.value}`.match(/replica (\d+)/i)?.[1];
  if (chart === "time") dom.send("show-time", { replica: Number(replica ?? 0), ns: point.x * 1e9 });
  if (chart === "requests") dom.send("show-request", point.y);
}

function onRelayout(plot, change) {
  if (change["xaxis.autorange"]) dom.send("zoom", null);
  else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) dom.send("zoom", plot.layout.xaxis.range);
}

let drawn = Promise.resolve();
// One chart at a time, so that the page answers while the rest are drawn.
function inTurn(act) {
  drawn = drawn.then(() => new Promise((resume) => setTimeout(resume))).then(act);
}

for (const section of document.querySelectorAll("section.chart")) {
  const figures = dom.dataOf(section);
  const plot = section.querySelector(".plot");
  const select = section.querySelector("select");
  const isOverTime = "overTime" in section.dataset;
  const draw = () => {
    const figure = JSON.parse(JSON.stringify(figures[select ? select.selectedIndex : 0][1], withColours));
    if (isOverTime && timeRange) figure.layout.xaxis.range = [...timeRange];
    plot.style.height = `${figure.layout.height}px`;
    const options = { responsive: true, displayModeBar: false, doubleClick: "autosize" };
    return Plotly.react(plot, figure.data.map(filtered), figure.layout, options);
  };
  plot.style.height = `${figures[0][1].layout.height}px`;
  select?.addEventListener("change", () => inTurn(draw));
  redraws.push({ draw, isOverTime });
  inTurn(async () => {
    await draw();
    plot.on("plotly_click", ({ points: [point] }) => onClick(section, point));
    if (isOverTime) plot.on("plotly_relayout", (change) => onRelayout(plot, change));
  });
}

function redraw(charts) {
  for (const { draw } of charts) inTurn(draw);
}

dark.addEventListener("change", () => redraw(redraws));
dom.on("filter", (test) => {
  isChosen = test;
  redraw(redraws);
});
dom.on("zoom", (range) => {
  timeRange = range && [...range];
  redraw(redraws.filter((chart) => chart.isOverTime));
});
