// What the other scripts share. They talk to each other through events.
const [whole, decimals] = [0, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));

globalThis.dom = {
  byId: (id) => document.getElementById(id),
  dataOf: (section) => JSON.parse(section.querySelector("script").textContent),
  send: (name, detail) => document.dispatchEvent(new CustomEvent(name, { detail })),
  on: (name, act) => document.addEventListener(name, (event) => act(event.detail)),

  // Strings become text, never markup.
  make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children.flat());
    return element;
  },
  row: (tag, cells, properties = {}) => dom.make("tr", properties, ...cells.map((cell) => dom.make(tag, {}, cell))),
  link: (target, text, onclick) => dom.make("a", { href: `#${target}`, onclick }, text),
  stepLink: (step, text = step.step) => dom.link("inspector", text, () => dom.send("show-step", step)),
  requestLink: (id) => (dom.byId("life") ? dom.link("life", id, () => dom.send("show-request", id)) : id),

  figure(value) {
    if (typeof value !== "number") return value ?? "-";
    return (Math.abs(value) < 100 ? decimals : whole).format(value);
  },
  count: (number, noun) => `${dom.figure(number)} ${noun}${number === 1 ? "" : "s"}`,
};
