// The table of requests, to sort and filter.
const { byId, make } = dom;
const ROWS = 50;
const KINDS = {
  all: () => true,
  wrong: (request) => Boolean(request.check),
  "missed the SLO": (request) => request.meets_slo === "missed",
  preempted: (request) => request.preemptions > 0,
  rejected: (request) => request.status === "rejected",
  aborted: (request) => request.status === "aborted",
};

const timeOfDay = (seconds) => new Date(Math.round(1e3 * seconds)).toISOString().slice(11, 23);

// A request reads its values from the columns, since copying them all would delay the page.
function unpack({ columns, words, followed, pauses, clock_s }) {
  class Request {
    constructor(row) {
      this.row = row;
    }
    get clock() {
      return clock_s === null ? null : timeOfDay(clock_s + this.arrival_s);
    }
    get is_followed() {
      return followed === null || followed.includes(this.request);
    }
    get pauses() {
      return pauses[this.request] ?? [];
    }
  }
  for (const [name, column] of Object.entries(columns)) {
    Object.defineProperty(Request.prototype, name, {
      get() {
        return name in words ? words[name][column[this.row]] : column[this.row];
      },
    });
  }
  return columns.request.map((_, row) => new Request(row));
}

// A comparison such as "ttft > 500", a request's number, or a part of a time of day, a session's name or a reason.
function matcher(text, labels) {
  const [, word, sign, bound] = text.match(/^([a-z][a-z -]*?)\s*([<>=])\s*([\d.]+)$/i) ?? [];
  const name = word && Object.keys(labels).find((key) => labels[key].toLowerCase().startsWith(word.toLowerCase()));
  const side = { "<": -1, "=": 0, ">": 1 }[sign];
  if (name) return (request) => request[name] !== null && Math.sign(request[name] - bound) === side;
  if (!text) return () => true;
  if (/^\d+$/.test(text)) return (request) => request.request === Number(text) || request.session === text;
  if (/^\d\d:[\d:.]*$/.test(text)) return (request) => request.clock?.startsWith(text);
  return (request) => [request.session, request.status, request.reason].some((words) => words?.includes(text));
}

function setUp(data) {
  const labels = Object.fromEntries(data.labels);
  const names = Object.keys(labels);
  const requests = unpack({ ...data, columns: JSON.parse(data.columns) });
  const table = byId("request-table");
  let range = null;
  let shown = ROWS;

  const cell = (request, name) => {
    if (name === "request") return dom.requestLink(request.request);
    if (name === "meets_slo" && request.meets_slo === "missed") {
      const over = data.bounds.filter(([key, , ms]) => request[key] > ms).map(([, label]) => label);
      return `✗ missed ${over.join(", ")}`;
    }
    if (name === "line") return `${request.line}`;
    return name === "arrival_s" ? request[name].toFixed(3) : dom.figure(request[name]);
  };
  const draw = () => {
    const tests = [KINDS[byId("request-kind").value], matcher(byId("request-search").value.trim(), labels)];
    if (range) tests.push((request) => range[0] <= request.arrival_s && request.arrival_s < range[1]);
    const left = requests.filter((request) => tests.every((test) => test(request)));
    const rows = left.slice(0, shown).map((request) => names.map((name) => cell(request, name)));
    let when = range ? ` that were sent from ${dom.figure(range[0])} to ${dom.figure(range[1])} s` : "";
    if (range && data.clock_s !== null) when += ` (${range.map((at) => timeOfDay(data.clock_s + at)).join(" to ")})`;
    table.tBodies[0].replaceChildren(...rows.map((cells) => dom.row("td", cells)));
    byId("request-count").textContent = `${rows.length} of ${dom.count(left.length, "request")}${when}.`;
    byId("more-requests").hidden = left.length <= shown;
    if (left.length) run.showLife(left[0].request, left[0]);
    else byId("request-count").append(' Filter by a number, a session, or a heading as in "ttft > 500".');
  };
  // Empty cells go last, whichever way it is sorted.
  const sort = (name, sign) => {
    requests.sort(
      (a, b) => (a[name] === null) - (b[name] === null) || sign * ((a[name] > b[name]) - (a[name] < b[name])),
    );
    draw();
  };

  const headings = names.map((name) =>
    make("th", { ariaSort: name === data.order ? "descending" : null }, labels[name]),
  );
  for (const [n, heading] of headings.entries()) dom.sortsBy(heading, (sign) => sort(names[n], sign));
  table.tHead.append(make("tr", {}, headings));
  byId("request-kind").onchange = draw;
  byId("request-search").oninput = draw;
  byId("more-requests").onclick = () => {
    shown *= 2;
    draw();
  };
  dom.on("zoom", (zoomed) => {
    range = zoomed;
    draw();
  });
  const showLife = (id) => {
    const request = requests.find((each) => each.request === id);
    run.showLife(id, request);
  };
  dom.on("show-request", showLife);
  sort(data.order, -1);
  if (data.first === null) return;
  showLife(data.first);
  byId("life").focus();
}

if (byId("request-list")) setUp(dom.dataOf(byId("request-list")));
