// In Gradio's dropdowns, Enter selects the first option that contains the typed text, so "float16" becomes
// "bfloat16". Here Enter commits the text itself, as a blur does, unless an arrow key has highlighted an option.
(() => {
  const listen = (type, handle) =>
    document.addEventListener(type, (event) => event.target.role === "combobox" && handle(event, event.target), true);

  listen("input", (_, input) => input.toggleAttribute("data-typed", true));
  listen("blur", (_, input) => input.removeAttribute("data-typed"));
  listen("keydown", (event, input) => {
    if (!input.hasAttribute("data-typed") || event.isComposing) return;
    // app.css hides the highlight on the first match while `data-typed` is set, so ArrowDown only reveals it.
    if (event.key === "Enter" || event.key === "ArrowDown") event.stopPropagation();
    if (event.key === "Enter") input.blur();
    if (event.key === "ArrowDown" || event.key === "ArrowUp") input.removeAttribute("data-typed");
  });
})();
