// Tables sort by a click on a heading, or by Enter. A long one has a filter.
dom.sortsBy = (heading, sort) => {
  const turn = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    sort(sign);
  };
  heading.tabIndex = 0;
  heading.addEventListener("click", turn);
  heading.addEventListener("keydown", (event) => event.key === "Enter" && turn());
};

function compare(a, b) {
  if (a.dataset.number && b.dataset.number) return a.dataset.number - b.dataset.number;
  return a.textContent.localeCompare(b.textContent);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  const body = heading.closest("table").tBodies[0];
  const cell = (row) => row.cells[heading.cellIndex];
  dom.sortsBy(heading, (sign) => body.append(...[...body.rows].sort((a, b) => sign * compare(cell(a), cell(b)))));
}

for (const filter of document.querySelectorAll(".table-filter")) {
  const body = filter.closest("section").querySelector("tbody");
  filter.oninput = ({ target }) => {
    const words = target.value.toLowerCase().split(/\s+/);
    const rows = [...body.rows];
    for (const row of rows) {
      const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
      row.hidden = !words.every((word) => text.includes(word));
    }
    const left = rows.filter((row) => !row.hidden);
    filter.querySelector("output").textContent = `${dom.figure(left.length)} of ${dom.count(rows.length, "row")}`;
  };
}
