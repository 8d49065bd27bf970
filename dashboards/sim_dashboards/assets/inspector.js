// The step inspector: a step's packed rows, who owns each, and the blocks behind them.
const inspector = (() => {
  const section = document.getElementById("inspector");
  if (!section) return null;
  const { steps, tables, blockSize, first } = JSON.parse(section.querySelector("script").textContent);
  const byId = (id) => document.getElementById(id);
  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  let current = 0;

  const blockMap = (step, cache, [, , start, rows, table]) =>
    tables[table].map((id, n) => {
      const written = n >= Math.floor(start / blockSize) && n * blockSize < start + rows;
      const outside = step.out_of_range?.[cache]?.includes(id);
      return make("span", { className: `block${written ? " written" : ""}${outside ? " outside" : ""}` }, id);
    });

  function show(index) {
    current = Math.max(0, Math.min(steps.length - 1, index));
    const step = steps[current];
    const caches = Object.keys(step.caches ?? {});
    const prefills = step.pieces.filter((piece) => piece[1]).length;
    const decoders = step.pieces.length - prefills + step.other_decoders;
    byId("step-number").value = step.step;
    byId("step-title").textContent = [
      `Step ${step.step}${step.count > 1 ? ` to ${step.step + step.count - 1}` : ""} of replica ${step.replica}`,
      `${(step.start_ns / 1e9).toFixed(3)} s, for ${((step.end_ns - step.start_ns) / 1e6).toFixed(2)} ms`,
      `${prefills && decoders ? "mixed: " : ""}${prefills} prefilling, ${decoders} decoding`,
      step.limit !== "none" && `held back by ${step.limit.replace("_", " ")}`,
      step.preempted.length && `preempted ${step.preempted.join(", ")}`,
    ].filter(Boolean).join(" · ");
    const waits = (step.critical_path ?? []).map(([stage, ns]) => `${stage} ${(ns / 1e6).toFixed(2)} ms`);
    byId("step-path").textContent = waits.length ? `Critical path: ${waits.join(" → ")}` : "";
    const titles = ["Packed rows", "Request", "Kind", "Cached", ...caches.map((c) => `${c} cache (${step.caches[c]} blocks)`)];
    const lines = [make("tr", {}, ...titles.map((title) => make("th", {}, title)))];
    const strip = [];
    const total = step.pieces.reduce((sum, piece) => sum + piece[3], step.other_decoders);
    let row = 0;
    for (const piece of step.pieces) {
      const [request, prefill, start, rows] = piece;
      const kind = prefill ? "prefill" : "decode";
      const label = rows / total > 0.04 ? request : "";
      strip.push(make("span", { className: kind, title: `request ${request}`, style: `flex-grow:${rows}` }, label));
      const cells = [[`${row}–${row + rows - 1}`], [request], [kind], [start], ...caches.map((c) => blockMap(step, c, piece))];
      lines.push(make("tr", {}, ...cells.map((content) => make("td", {}, ...content))));
      row += rows;
    }
    if (step.other_decoders) {
      strip.push(make("span", { className: "decode", style: `flex-grow:${step.other_decoders}` }, "\u00a0"));
      const cells = [`from ${row}`, `${step.other_decoders} others`, "decode", "advanced together"];
      lines.push(make("tr", {}, ...cells.map((content) => make("td", {}, content))));
    }
    byId("step-rows").replaceChildren(...strip);
    byId("step-table").replaceChildren(...lines);
  }

  function showNearest(replica, key, value) {
    const distance = (step) => (step.replica === replica ? Math.abs(step[key] - value) : Infinity);
    show(steps.reduce((best, step, n) => (distance(step) < distance(steps[best]) ? n : best), 0));
  }

  byId("previous").onclick = () => show(current - 1);
  byId("next").onclick = () => show(current + 1);
  byId("step-number").onchange = (event) => showNearest(steps[current].replica, "step", Number(event.target.value));
  for (const link of document.querySelectorAll("a[data-step]")) {
    link.onclick = () => showNearest(Number(link.dataset.replica), "step", Number(link.dataset.step));
  }
  showNearest(first[0], "step", first[1]);
  return { showNearest };
})();
