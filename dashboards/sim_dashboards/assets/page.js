// Draws the charts, and makes tables sort.
let drawn = Promise.resolve();
for (const section of document.querySelectorAll("section.chart")) {
  const figures = JSON.parse(section.querySelector("script").textContent);
  const plot = section.querySelector(".plot");
  const select = section.querySelector("select");
  const draw = () => {
    const figure = figures[select ? select.selectedIndex : 0][1];
    plot.style.height = `${figure.layout.height}px`;
    return Plotly.react(plot, figure.data, figure.layout, { responsive: true, displayModeBar: false });
  };
  select?.addEventListener("change", draw);
  plot.style.height = `${figures[0][1].layout.height}px`;
  // One chart at a time, top first, so that the page answers while the rest are drawn.
  drawn = drawn.then(() => new Promise((resume) => setTimeout(resume))).then(draw).then(() =>
    plot.on("plotly_click", ({ points: [point] }) => {
      const command = section.querySelector(".command");
      if (point.customdata) Object.assign(command, { hidden: false, textContent: point.customdata });
      const replica = Number(`${point.data.name} ${select?.value}`.match(/replica (\d+)/i)?.[1] ?? 0);
      if (plot.id === "time") inspector?.showNearest(replica, "end_ns", point.x * 1e9);
    }),
  );
}

for (const heading of document.querySelectorAll(".sortable th")) {
  const sort = () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (a, b) =>
      a.dataset.number && b.dataset.number ? a.dataset.number - b.dataset.number : a.textContent.localeCompare(b.textContent);
    body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[heading.cellIndex], b.cells[heading.cellIndex])));
  };
  heading.addEventListener("click", sort);
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sort());
}
