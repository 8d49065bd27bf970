// The step inspector: a step's packed rows, who owns each, and which are wrong.
const { steps } = run;
const { byId, make } = dom;
let current = 0;

const isAt = (step, { replica, step: number }) =>
  step.replica === replica && step.step <= number && number < step.step + step.count;

// What is wrong with a request's rows in this step, or nothing.
function fault(step, request) {
  const own = run.findings.filter((finding) => finding.request === request);
  if (isAt(step, run.blame) && run.blame.request === request) return `✗ first wrong${run.blame.where}`;
  if (own.some((finding) => isAt(step, finding))) return "✗ wrong here";
  const earlier = own.find((finding) => finding.replica !== step.replica || finding.step < step.step);
  return earlier && step.wrong?.includes(request) ? `✗ wrong since step ${earlier.step}` : "";
}

function title(step) {
  const prefills = step.prefills.length;
  return [
    `Step ${step.name} of replica ${step.replica}`,
    step.took_ns && `${(step.start_ns / 1e9).toFixed(3)} s, for ${(step.took_ns / 1e6).toFixed(2)} ms`,
    `${prefills && step.decoders ? "mixed: " : ""}${prefills} prefilling, ${step.decoders} decoding`,
    step.limit !== "none" && `held back by ${run.limits[step.limit]}`,
    step.preempted.length && `preempted request ${step.preempted.join(", ")}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function showRows(step) {
  const caches = Object.keys(step.caches ?? {});
  const titles = ["Packed rows", "Request", "Kind", "Cached"];
  const lines = [dom.row("th", [...titles, ...caches.map((cache) => `${cache} cache (${step.caches[cache]} blocks)`)])];
  const strip = [];
  const total = step.pieces.reduce((sum, piece) => sum + piece.rows, step.other_decoders);
  let first = 0;
  for (const piece of step.pieces) {
    const kind = piece.prefill ? "prefill" : "decode";
    const wrong = fault(step, piece.request);
    const label = `${wrong && "✗ "}${piece.rows / total > 0.04 ? piece.request : ""}`;
    const look = { className: wrong ? "wrong" : kind, style: `flex-grow:${piece.rows}` };
    strip.push(make("span", { ...look, title: `request ${piece.request}` }, label));
    const cells = [
      `${first}–${first + piece.rows - 1}`,
      dom.requestLink(piece.request),
      wrong ? [kind, make("br", {}), make("b", {}, wrong)] : kind,
      piece.start,
      ...caches.map((cache) => run.blockButtons(step, cache, piece)),
    ];
    lines.push(dom.row("td", cells, { className: wrong && "wrong" }));
    first += piece.rows;
  }
  if (step.other_decoders) {
    strip.push(make("span", { className: "decode", style: `flex-grow:${step.other_decoders}` }, "\u00a0"));
    lines.push(dom.row("td", [`from ${first}`, `${step.other_decoders} not listed`, "decode", ""]));
  }
  if (step.padding_rows) {
    const wrong = fault(step, null);
    const kind = wrong ? ["padding", make("br", {}), make("b", {}, wrong)] : "padding";
    const cells = [`${first}–${first + step.padding_rows - 1}`, "none", kind, ""];
    lines.push(dom.row("td", cells, { className: wrong && "wrong" }));
  }
  byId("step-rows").replaceChildren(...strip);
  byId("step-table").replaceChildren(...lines);
}

function show(index) {
  current = Math.max(0, Math.min(steps.length - 1, index));
  const step = steps[current];
  const waits = (step.critical_path ?? []).map(([stage, us]) => `${stage} ${(us / 1e3).toFixed(2)} ms`);
  const findings = run.findings.filter((finding) => isAt(step, finding));
  byId("step-number").value = step.step;
  if (byId("step-replica")) byId("step-replica").value = step.replica;
  byId("step-missing").replaceChildren();
  byId("step-title").textContent = title(step);
  byId("step-path").textContent = waits.length ? `Critical path: ${waits.join(" → ")}` : "";
  byId("step-findings").replaceChildren(...findings.map((finding) => make("p", {}, `✗ ${finding.text}`)));
  showRows(step);
  if (isAt(step, run.blame) && run.blame.block !== null) run.showHistory(step.replica, run.blame.block);
  else byId("block-history").replaceChildren();
}

function showLeast(distance) {
  show(steps.reduce((best, step, n) => (distance(step) < distance(steps[best]) ? n : best), 0));
}

function whyMissing({ replica, step }) {
  if (!(step >= 0 && step < run.stepCounts[replica])) return [make("p", {}, `Replica ${replica} ran no step ${step}.`)];
  const missing = make("p", {}, `Step ${step} is not on this page, so the nearest is shown.`);
  return run.command ? [missing, ...dom.command(`${run.command} --show-step ${replica}:${step}`)] : [missing];
}

function showStep(wanted) {
  const away = (step) => (isAt(step, wanted) ? 0 : Math.abs(step.step - wanted.step));
  showLeast((step) => (step.replica === wanted.replica ? away(step) : Infinity));
  if (!isAt(steps[current], wanted)) byId("step-missing").replaceChildren(...whyMissing(wanted));
  byId("step-number").value = wanted.step;
}

if (steps.length) {
  const typed = () => ({ replica: Number(byId("step-replica")?.value ?? 0), step: Number(byId("step-number").value) });
  byId("previous").onclick = () => show(current - 1);
  byId("next").onclick = () => show(current + 1);
  byId("slowest-step").onclick = () => showLeast((step) => -step.each_ms);
  byId("slowest-step").hidden = !steps[0].took_ns;
  byId("inspector").onchange = () => showStep(typed());
  for (const link of document.querySelectorAll("a[data-step]")) {
    link.onclick = () => showStep({ replica: Number(link.dataset.replica), step: Number(link.dataset.step) });
  }
  dom.on("show-step", showStep);
  dom.on("show-time", ({ replica, ns }) =>
    showLeast((step) => (step.replica === replica ? Math.abs(step.end_ns - ns) : Infinity)),
  );
  showStep(run.first);
  if (run.opensAtStep) byId("inspector").focus();
}
