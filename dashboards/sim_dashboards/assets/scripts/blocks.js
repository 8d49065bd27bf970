// The KV blocks behind a step's rows, and each block's history.
const SUSPECT = "✗ written: a suspect for the first finding";

function use(piece, place) {
  if (place * run.blockSize >= piece.start + piece.rows) return "held";
  return place >= Math.floor(piece.start / run.blockSize) ? "written" : "read";
}

// Neighbouring steps in which a request does the same with the block become one entry.
function history(replica, id) {
  const entries = [];
  const open = new Map();
  for (const step of run.steps.filter((each) => each.replica === replica)) {
    for (const request of step.preempted.filter((each) => open.delete(each))) {
      entries.push({ request, what: "given up in a preemption", first: step, last: step });
    }
    for (const piece of step.pieces.filter((each) => each.table.includes(id))) {
      const what = use(piece, piece.table.indexOf(id));
      if (open.get(piece.request)?.what !== what) {
        entries.push({ request: piece.request, what, first: step });
        open.set(piece.request, entries.at(-1));
      }
      open.get(piece.request).last = step;
    }
  }
  // No table shows a stray write, but the checks traced it.
  for (const write of run.blame.writes.filter((each) => replica === run.blame.replica && each.blocks.includes(id))) {
    const step = { replica, step: write.step };
    const isSame = ({ request, what, first, last }) =>
      request === write.request && what === "written" && first.step === write.step && last.step === write.step;
    const listed = entries.find(isSame);
    if (listed) listed.what = SUSPECT;
    else entries.push({ request: write.request ?? "a padding row", what: SUSPECT, first: step, last: step });
  }
  return entries.sort((a, b) => a.first.step - b.first.step);
}

function showHistory(replica, id) {
  const rows = history(replica, id).map(({ request, what, first, last }) => {
    const steps = first === last ? [dom.stepLink(first)] : [dom.stepLink(first), " to ", dom.stepLink(last)];
    return dom.row("td", [steps, request, what]);
  });
  const table = dom.make("table", {}, dom.row("th", ["Steps", "Request", "The block is"]), rows);
  const heading = dom.make("h3", {}, `History of block ${id}, by the block tables of the steps on this page`);
  dom.byId("block-history").replaceChildren(heading, dom.make("div", { className: "scroll medium" }, table));
}

run.showHistory = showHistory;
run.blockButtons = (step, cache, piece) =>
  piece.table.map((id, place) => {
    const outside = step.out_of_range?.[cache]?.includes(id);
    const className = `block ${use(piece, place)}${outside ? " outside" : ""}`;
    return dom.make("button", { className, onclick: () => showHistory(step.replica, id) }, id);
  });
