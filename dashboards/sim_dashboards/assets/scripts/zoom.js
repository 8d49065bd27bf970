// Sets the range of time without a mouse.
const form = dom.byId("zoom");
if (form) {
  const { from, to } = form.elements;
  form.onsubmit = (event) => {
    event.preventDefault();
    const range = [from.valueAsNumber, to.valueAsNumber].sort((a, b) => a - b);
    if (range[0] < range[1]) dom.send("zoom", range);
  };
  form.onreset = () => dom.send("zoom", null);
  dom.byId("worst")?.addEventListener("click", (event) => dom.send("zoom", JSON.parse(event.target.dataset.range)));
  dom.on("zoom", (range) => {
    [from.value, to.value] = range ? range.map((seconds) => Number(seconds.toFixed(3))) : ["", ""];
  });
}
