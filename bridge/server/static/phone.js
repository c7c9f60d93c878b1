// The phone in the page: a call to an agent, over the socket at /api/phone.

import { act, rest } from "./action.js";
import { AudioLine, lackOfAudio } from "./audio-line.js";
import { byId, el, offer, setText } from "./dom.js";
import { ending, link, refusalOf } from "./format.js";

const KEYS = [..."123456789*0#"];
const CONNECTED = "Connected. Speak over the agent to interrupt it.";
const ADVICE = {
  draining: "Call again when it is back.",
  full: "Call again when one has ended, or raise server.max_calls.",
  overloaded: "Call again in a moment.",
  models_full: "Call again when one has ended.",
  no_agent: "Choose another.",
  rejected: "See what hooks.call_start answers.",
  hook_failed: "The bridge's log says why.",
};

const panel = byId("phone");
let line = null;
let isMuted = false;

/** `state` is calling, talking, troubled, or over; or idle, which hides the panel. */
function show(state, status = "") {
  const hadFocus = panel.contains(document.activeElement);
  const isOver = state === "over" || state === "idle";
  panel.dataset.state = state;
  setText(byId("phone-status"), status);
  byId("agent").disabled = byId("call").disabled = !isOver;
  for (const button of panel.querySelectorAll("#keypad button, #mute")) button.disabled = state === "calling";
  if (!isOver) return;
  [byId("call"), byId("dismiss")].forEach(rest);
  if (hadFocus) byId("call").focus({ preventScroll: true });
}

function showLevels(peaks) {
  for (const who of ["caller", "agent"]) {
    byId(`${who}-level`).style.transform = `scaleX(${Math.sqrt(peaks[who])})`;
  }
}

function showMuted(muted) {
  isMuted = muted;
  byId("mute").textContent = isMuted ? "Unmute" : "Mute";
  byId("mute").classList.toggle("danger", isMuted);
}

export function offerAgents(agents) {
  offer(
    byId("agent"),
    agents.map(({ name, model }) => [name, `${name} (${model.split("/")[0]})`]),
  );
}

/** With no `status`, the panel goes too. */
export function hangUp(status) {
  line?.close();
  line = null;
  show(status ? "over" : "idle", status);
}

async function dial() {
  if (lackOfAudio()) return show("over", lackOfAudio());
  let isConnected = false;
  const showTrouble = (trouble) => {
    if (trouble) show(isConnected ? "troubled" : "calling", trouble);
    else if (isConnected) show("talking", isMuted ? "Muted. The agent cannot hear you." : CONNECTED);
  };
  const mine = (line = new AudioLine({
    message(message) {
      if (message.type === "call") {
        isConnected = true;
        showTrouble("");
        location.hash = link(message);
      } else if (message.type === "ended") {
        hangUp(`The call ended: ${ending(message.reason).label}.`);
      } else if (message.type === "refused") {
        hangUp(`The call was refused. ${refusalOf(message.reason)}. ${ADVICE[message.reason] ?? ""}`.trim());
      }
    },
    second: () => mine.send({ type: "ping", name: "" }),
    trouble: showTrouble,
    microphoneLost: () =>
      hangUp("The microphone was lost, so the call was ended. Plug it in, then call again."),
    lost: hangUp,
    levels: showLevels,
  }));
  showMuted(false);
  showLevels({ caller: 0, agent: 0 });
  show("calling", "Calling…");
  byId("end-call").focus({ preventScroll: true });
  rest(byId("end-call"));
  try {
    await mine.prepare();
    await mine.openMicrophone();
    mine.connect("api/phone", { agent: byId("agent").value });
  } catch (error) {
    if (line === mine) hangUp(error.message);
  }
}

const press = (name) => line?.send({ type: "key", name });

byId("keypad").append(...KEYS.map((key) => el("button", { onclick: () => press(key) }, key)));
addEventListener("keydown", ({ key, target, repeat, ctrlKey, metaKey }) => {
  if (KEYS.includes(key) && !(repeat || ctrlKey || metaKey || target.matches("input, select"))) press(key);
});
act(byId("call"), () => void dial()); // not awaited: the browser may ask for permission for ever
act(byId("end-call"), () => hangUp("You hung up."));
act(byId("dismiss"), () => hangUp());
byId("mute").onclick = () => {
  showMuted(!isMuted);
  line.isMuted = isMuted;
};
