// A modal form, which stays open and shows the reason when its action fails.

import { h } from "./dom.js";

/** Resolves once it has closed. `act` gets the fields' values, in order. */
export function ask({ title, text, fields = [], verb, danger = false, required = false, act }) {
  const inputs = fields.map(({ label, ...properties }) =>
    h("input", { required: true, autocomplete: "off", spellcheck: false, ...properties }),
  );
  const problem = h("p.problem", { role: "alert" });
  const submit = h(danger ? "button.danger.solid" : "button.solid", verb);
  const cancel = h("button", { type: "button", autofocus: danger, onclick: () => dialog.close() }, "Cancel");
  const form = h(
    "form",
    h("h2", title),
    h("p", text),
    inputs.map((input, index) => h("label", fields[index].label, input)),
    problem,
    h("div.buttons", !required && cancel, submit),
  );
  const dialog = h("dialog", { ariaLabel: title }, form);
  let acting = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (acting) return;
    acting = submit.ariaBusy = true;
    try {
      await act(...inputs.map((input) => input.value));
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    acting = submit.ariaBusy = false;
  };
  document.body.append(dialog);
  dialog.showModal();
  inputs[0]?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.remove());
  });
}
