// Listening in on a live call, and taking it over, by the socket at /api/calls/{id}/listen.

import { action, relabel } from "./action.js";
import { callPath } from "./api.js";
import { AudioLine, lackOfAudio } from "./audio-line.js";
import { el, setText } from "./dom.js";

const MOST_BEHIND_S = 1;
const STATUS = {
  off: "",
  connecting: "Connecting…",
  listening: "You are listening. Nobody can hear you.",
  speaking: "You have the call. The caller hears you, and the agent is silent.",
};

/** `takeNote` gives what the agent is told on handing back. Aborting `signal` hands back too. */
export function listening(id, takeNote, signal) {
  const status = el("p.listening", { role: "status" });
  const listenButton = action("button.switch", "Listen", () => (line ? stop() : void listen()));
  const takeButton = action("button.switch", "Take over", () =>
    state === "speaking" ? handBack(takeNote()) : takeOver(),
  );
  let line = null;
  let state = "off";
  let problem = ""; // it stays until the next step
  let onAnswer = () => {};

  const nextAnswer = () => new Promise((resolve) => (onAnswer = resolve));

  function show(newState, newProblem = "") {
    [state, problem] = [newState, newProblem];
    const isSpeaking = state === "speaking";
    if (line) line.isSending = isSpeaking;
    if (!isSpeaking) line?.closeMicrophone();
    relabel(listenButton, line ? "Stop listening" : "Listen");
    relabel(takeButton, isSpeaking ? "Hand back" : "Take over");
    listenButton.disabled = isSpeaking;
    takeButton.classList.toggle("primary", isSpeaking);
    showTrouble("");
    onAnswer();
  }

  function showTrouble(trouble) {
    setText(status, trouble || problem || STATUS[state]);
    status.className = `listening ${trouble || problem ? "bad" : state}`;
  }

  function stop(why) {
    line?.close();
    line = null;
    show("off", why);
  }

  function onMessage({ type, reason }) {
    if (type === "listening") show("listening");
    else if (type === "taken_over") show("speaking");
    else if (type === "handed_back" && state === "speaking") show("listening");
    else if (type === "refused" && state === "connecting") stop(reason);
    else if (type === "refused") show("listening", reason);
    else if (type === "ended") stop();
  }

  async function listen() {
    if (lackOfAudio()) return show("off", lackOfAudio());
    const mine = (line = new AudioLine({
      message: onMessage,
      trouble: showTrouble,
      microphoneLost: () => handBack("", "The microphone was lost, so the agent has the call again."),
      lost: (why) => stop(state === "speaking" ? `${why} You no longer have the call.` : why),
    }));
    show("connecting");
    try {
      await mine.prepare(MOST_BEHIND_S);
      mine.connect(`${callPath(id)}/listen`);
    } catch (error) {
      if (line === mine) stop(error.message);
    }
  }

  async function takeOver() {
    if (!line) await listen();
    if (state === "connecting") await nextAnswer();
    const mine = line;
    await mine?.openMicrophone(); // first, so that a caller is never left with nobody
    if (!mine || mine.isClosed) return;
    mine.send({ type: "take_over" });
    await nextAnswer();
  }

  function handBack(text, why) {
    line.send({ type: "hand_back", ...(text && { text }) });
    show("listening", why);
  }

  signal.addEventListener("abort", () => stop());
  return { buttons: [listenButton, takeButton], status };
}
