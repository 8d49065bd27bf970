// A button beside each command copies it.
dom.copyButton = (code) => {
  const button = dom.make("button", { className: "copy" }, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
    await navigator.clipboard?.writeText(code.textContent);
    button.textContent = "Copied";
  };
  return button;
};

dom.command = (line) => {
  const code = dom.make("code", {}, line);
  return [code, dom.copyButton(code)];
};

for (const code of document.querySelectorAll(".commands code")) code.after(dom.copyButton(code));
