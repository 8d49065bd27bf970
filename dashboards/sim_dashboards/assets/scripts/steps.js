// The steps that the page holds. Each came as a list of values, to keep the file small.
const section = dom.byId("inspector");
const data = section ? dom.dataOf(section) : { steps: [] };

function unpacked(values) {
  const step = Object.fromEntries(data.fields.map((field, n) => [field, values[n]]));
  step.end_ns = step.start_ns + step.took_ns;
  step.pieces = step.pieces.map(([request, prefill, start, rows, table]) => ({
    request,
    prefill,
    start,
    rows,
    table: data.tables[table] ?? [],
  }));
  step.prefills = step.pieces.filter((piece) => piece.prefill);
  step.decoders = step.pieces.length - step.prefills.length + step.other_decoders;
  step.each_ms = step.took_ns / step.count / 1e6;
  step.name = step.count > 1 ? `${step.step} to ${step.step + step.count - 1}` : `${step.step}`;
  return step;
}

globalThis.run = { ...data, steps: data.steps.map(unpacked) };
