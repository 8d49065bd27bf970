// Narrows a validation to a model, a GPU or an engine, and scores what is left.
const section = dom.byId("filters");

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function score(label, rows) {
  const error = (100 * median(rows.map((row) => Math.abs(row.error)))).toFixed(1);
  const bias = 100 * median(rows.map((row) => row.error));
  const side = `${Math.abs(bias).toFixed(1)}% too ${bias < 0 ? "low" : "high"}`;
  return `${label}: median error ${error}% over ${dom.count(rows.length, "run")}; the median prediction is ${side}.`;
}

if (section) {
  const errors = dom.dataOf(section);
  const selects = [...section.querySelectorAll("select")];
  const isChosen = (facets) => selects.every((select, n) => [0, facets[n] + 1].includes(select.selectedIndex));
  const show = () => {
    for (const row of document.querySelectorAll("tr[data-facets]")) {
      row.hidden = !isChosen(JSON.parse(row.dataset.facets));
    }
    const left = errors.filter((row) => isChosen(row.facets));
    const lines = [...Map.groupBy(left, (row) => row.label)].map(([label, rows]) => score(label, rows));
    dom.byId("filtered").textContent = lines.join("\n") || "No run has all of these.";
  };
  section.onchange = () => {
    show();
    dom.send("filter", isChosen);
  };
  show();
}
