// What an admin can do to a live call.

import { action } from "./action.js";
import { callPath, post, unlessGone } from "./api.js";
import { el, offer, setText } from "./dom.js";
import { listening } from "./listening.js";
import { session } from "./session.js";

/** A call that has just ended by itself needs no error. */
export const hangUpButton = (id, onDone) =>
  action("button.danger.admin", "Hang up", () =>
    post(`${callPath(id)}/hangup`)
      .catch(unlessGone)
      .then(onDone),
  );

export function callControls(id, onDone, signal) {
  const placeholder = "Tell the agent something";
  const text = el("input", { placeholder, ariaLabel: placeholder, maxLength: 2000, dir: "auto" });
  const destination = el("select", { ariaLabel: "Transfer to" });
  const progress = el("p.muted", { role: "status" });
  const listener = listening(id, takeText, signal);
  let transfersSeen = 0;

  function takeText() {
    const taken = text.value.trim();
    text.value = "";
    return taken;
  }

  const send = action("button", "Send", async () => {
    const typed = text.value;
    if (!typed.trim()) return text.focus();
    await post(`${callPath(id)}/message`, { text: typed.trim() });
    if (text.value === typed) text.value = "";
    onDone();
  });

  const transfer = action("button", "Transfer", async () => {
    const name = destination.value;
    if (!name) return destination.focus();
    await post(`${callPath(id)}/transfer`, { destination: name });
    destination.value = "";
    setText(progress, `Transferring to ${name}…`);
  });

  const talk = el("div.buttons", listener.buttons);
  const transferring = el("div.field", destination, transfer);
  const forms = el("div.controls.admin", el("form.field.wide", text, send), transferring);
  const buttons = el("div.buttons.admin", talk, hangUpButton(id, onDone));
  const notes = el("div.notes", listener.status, progress);

  function update(call) {
    const isTalking = call.state === "live";
    buttons.hidden = !(isTalking || call.state === "ringing" || call.state === "queued");
    talk.hidden = forms.hidden = notes.hidden = !isTalking;
    const names = session.agents.find(({ name }) => name === call.agents.at(-1))?.transfers ?? [];
    transferring.hidden = !names.length;
    offer(destination, [["", "Transfer to…"], ...names.map((name) => [name, name])]);
    const transfers = call.events.filter(({ type }) => type === "transfer").length;
    if (transfers > transfersSeen) setText(progress, "");
    transfersSeen = transfers;
  }

  buttons.hidden = forms.hidden = true;
  return { buttons, rows: [forms, notes], update };
}
