// Asks for confirmation of an action, sends it, and shows its result.

import { fetchJsonOrError } from "./api.js";
import { h } from "./dom.js";

const dialog = document.getElementById("confirmation");
const resultBanner = document.getElementById("result");

// The button holds all of the action, so a refresh during the confirmation cannot change it.
export function renderAction(action, label, question, query) {
  return h(action.startsWith("delete") ? "button.danger" : "button", {
    "data-action": action, "data-question": question, "data-query": new URLSearchParams(query),
  }, label);
}

export function clearResult() {
  resultBanner.hidden = true;
}

// Resolves to true if the action succeeded.
export async function runAction(button) {
  const { action, question, query } = button.dataset;
  if (!await confirmAction(question, button.textContent, button.className)) return false;
  const options = { method: "POST", headers: { "X-Tidelog-Action": action } };
  const { message, error } = await fetchJsonOrError("action", query, options);
  Object.assign(resultBanner, { textContent: message ?? error, hidden: false });
  resultBanner.classList.toggle("alert", Boolean(error));
  return !error;
}

function confirmAction(question, label, className) {
  const cancelButton = h("button", { autofocus: "" }, "Cancel");
  const confirmButton = Object.assign(h("button", label), { className });
  cancelButton.onclick = () => dialog.close();
  confirmButton.onclick = () => dialog.close("confirmed");
  dialog.replaceChildren(h("p.name", question), h("div.controls", cancelButton, confirmButton));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "confirmed");
  });
}
