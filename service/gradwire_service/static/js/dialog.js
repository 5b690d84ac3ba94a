// A modal form, which stays open and shows the reason when its action fails.

import { h } from "./dom.js";

const valueOf = (input) => (input.type === "file" ? input.files[0] : input.value);

/** Resolves once it has closed, as it does on `signal`. `act` gets the fields' values, in order. */
export async function ask({ title, text, fields = [], problem = "", verb, danger, required, signal, act }) {
  if (signal?.aborted) return;
  const inputs = fields.map(({ label, ...properties }) =>
    h("input", { required: true, autocomplete: "off", spellcheck: false, ...properties }),
  );
  const alert = h("p.problem", { role: "alert" }, problem);
  const submit = h(danger ? "button.danger.solid" : "button.solid", verb);
  const cancel = h("button", { type: "button", autofocus: danger, onclick: () => dialog.close() }, "Cancel");
  const form = h(
    "form",
    h("h2", title),
    h("p", text),
    inputs.map((input, index) => h("label", fields[index].label, input)),
    alert,
    h("div.buttons", !required && cancel, submit),
  );
  const dialog = h("dialog", { ariaLabel: title }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (submit.ariaBusy === "true") return;
    submit.ariaBusy = true;
    alert.textContent = "";
    try {
      await act(...inputs.map(valueOf));
      dialog.close();
    } catch (error) {
      alert.textContent = error.message;
    }
    submit.ariaBusy = false;
  };
  signal?.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  inputs[0]?.select();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
}
