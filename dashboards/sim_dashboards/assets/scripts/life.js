// One request's life: its phases, and the steps that ran meanwhile.
const { make, figure } = dom;
const LISTED_STEPS = 2000;

// Each is [name, from, to], in ms after the request was sent.
function phases(request) {
  const admitted = request.frontend_ms + request.queue_ms;
  const loading = admitted - (request.kv_load_ms ?? 0);
  const running = (from, to) => [
    ["prefill", from, Math.min(to, request.ttft_ms)],
    ["decoding", Math.max(from, request.ttft_ms), to],
  ];
  const all = [
    ["front end", 0, request.frontend_ms],
    ["queued", request.frontend_ms, loading],
    ["loading KV", loading, admitted],
  ];
  let resumed = admitted;
  for (const [from, to] of request.pauses) {
    all.push(...running(resumed, from), ["preempted", from, to]);
    resumed = to;
  }
  return [...all, ...running(resumed, request.e2el_ms)].filter(([, from, to]) => to - from > 0.005);
}

function totals(pairs) {
  const sums = new Map();
  for (const [name, value] of pairs) sums.set(name, (sums.get(name) ?? 0) + value);
  return [...sums];
}

const largest = (pairs) => totals(pairs).sort((a, b) => b[1] - a[1])[0];
const ownPrefill = (step, request) => step.prefills.find((piece) => piece.request === request.request);
const otherTokens = (step, request) =>
  step.prefills.reduce((sum, piece) => sum + (piece.request === request.request ? 0 : piece.rows), 0);

function stepsDuring(request, fromMs, toMs) {
  const ns = (ms) => request.arrival_s * 1e9 + ms * 1e6;
  const isMeanwhile = (step) => step.end_ns > ns(fromMs + 0.1) && step.start_ns < ns(toMs - 0.1);
  return run.steps.filter(
    (step) => isMeanwhile(step) && (step.replica === request.replica || ownPrefill(step, request)),
  );
}

function reasons(request, life) {
  const [name, ms] = largest(life.map(([phase, from, to]) => [phase, to - from]));
  const lines = [`Its longest phase is "${name}": ${figure(ms)} of ${figure(request.e2el_ms)} ms.`];
  const waited = `${figure(request.queue_ms)} ms queued and ${figure(request.ttft_ms - request.frontend_ms - request.queue_ms)} ms in prefill`;
  lines.push(`Its first token took ${figure(request.ttft_ms)} ms, with ${waited}.`);
  if (!request.is_followed) return lines;
  const queued = stepsDuring(request, request.frontend_ms, request.frontend_ms + request.queue_ms);
  const limit = largest(queued.map((step) => [step.limit, step.took_ns]))?.[0];
  if (limit && limit !== "none")
    lines.push(`While it was queued, the engine was mostly held back by ${run.limits[limit]}.`);
  const decoding = stepsDuring(request, request.ttft_ms, request.e2el_ms);
  const shared = decoding.filter((step) => otherTokens(step, request));
  if (shared.length) {
    const sharedMs = shared.reduce((sum, step) => sum + step.took_ns / 1e6, 0);
    const count = dom.count(shared.length, "step");
    lines.push(
      `After its first token, ${count} on this page had other requests' prefills, and took ${figure(sharedMs)} ms.`,
    );
  }
  return lines;
}

function strip(life) {
  const parts = life.map(([name, from, to]) => {
    const look = { className: name.replace(" ", "-"), style: `flex-grow:${to - from}` };
    return make("span", { ...look, title: `${name}: ${figure(to - from)} ms` }, name);
  });
  const sums = totals(life.map(([name, from, to]) => [name, to - from]));
  const words = sums.map(([name, ms]) => `${name} ${figure(ms)} ms`).join(" · ");
  return [make("div", { className: "strip" }, parts), make("p", { id: "phases" }, words)];
}

function stepTable(request, life) {
  const steps = stepsDuring(request, request.frontend_ms, request.e2el_ms).sort((a, b) => b.each_ms - a.each_ms);
  const part = (step) => {
    const own = ownPrefill(step, request);
    const middleMs = (step.start_ns + step.took_ns / 2) / 1e6 - request.arrival_s * 1e3;
    return own
      ? `prefill of ${dom.count(own.rows, "token")}`
      : (life.findLast(([, from]) => from <= middleMs)?.[0] ?? "");
  };
  const name = (step) => `step ${step.name}${run.stepCounts.length > 1 ? ` of replica ${step.replica}` : ""}`;
  const header = ["Its steps, slowest first", "Each (ms)", "This request", "Others' prefill tokens", "Decoders"];
  const rows = steps.slice(0, LISTED_STEPS).map((step) => {
    const figures = [otherTokens(step, request), step.decoders].map(figure);
    return dom.row("td", [dom.stepLink(step, name(step)), figure(step.each_ms), part(step), ...figures]);
  });
  const table = make("table", { id: "life-steps" }, dom.row("th", header), rows);
  return rows.length ? [make("div", { className: "scroll short-table", tabIndex: 0 }, table)] : [];
}

function coverage(request) {
  const keptMs = stepsDuring(request, request.ttft_ms, request.e2el_ms).reduce(
    (sum, step) => sum + step.took_ns / 1e6,
    0,
  );
  const share = keptMs / (request.e2el_ms - request.ttft_ms);
  return share < 0.9
    ? [make("p", {}, `These steps cover only ${(100 * share).toFixed()}% of its time after its first token.`)]
    : [];
}

function story(request) {
  const lengths = `${figure(request.input_len)} tokens in and ${figure(request.output_len)} out`;
  const cached = request.cached_tokens ? `, ${figure(request.cached_tokens)} of them cached` : "";
  const clock = request.clock ? ` (${request.clock})` : "";
  const line = request.line ? ` It is line ${request.line} of the trace.` : "";
  const sent = `Sent at ${request.arrival_s.toFixed(3)} s${clock}, with ${lengths}${cached}.${line}`;
  if (request.status !== "completed") return [make("p", {}, `${sent} It was ${request.status}: ${request.reason}.`)];
  const life = phases(request);
  const parts = [
    make("p", {}, [sent, ...reasons(request, life)].join(" ")),
    ...strip(life),
    ...stepTable(request, life),
  ];
  if (request.is_followed) return [...parts, ...coverage(request)];
  return [...parts, make("p", {}, "This page lacks most of its steps."), ...again(request.request)];
}

function again(id) {
  if (!run.command) return [];
  return [
    make("p", {}, "This command makes a page that has them:"),
    ...dom.command(`${run.command} --show-request ${id}`),
  ];
}

run.showLife = (id, request) => {
  const parts = request ? story(request) : [make("p", {}, "It is not on this page."), ...again(id)];
  dom.byId("life").replaceChildren(make("h3", {}, `The life of request ${id}`), ...parts);
};
