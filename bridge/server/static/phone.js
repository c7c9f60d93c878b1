// The phone in the page: joins the microphone and the speaker to a socket at /api/phone.

import { address } from "./api.js";
import { byId, el } from "./dom.js";
import { link, words } from "./format.js";

const KEYS = "123456789*0#";
const MOST_UNSENT_BYTES = 40_000; // five seconds
const MICROPHONE = { audio: { channelCount: 1, echoCancellation: true } };
const MICROPHONE_ERRORS = {
  NotAllowedError: "Allow this page to use the microphone, then call again.",
  NotFoundError: "No microphone was found.",
};

let call = null; // what has to be closed again: { context, microphone, socket }

function show(state, status) {
  byId("phone").dataset.state = state;
  byId("phone-status").textContent = status;
  byId("call").textContent = state === "idle" ? "Call" : "End call";
  byId("call").className = state === "idle" ? "primary" : "danger";
  byId("agent").disabled = state !== "idle";
  byId("mute").ariaPressed = "false";
  for (const button of document.querySelectorAll(".in-call button")) button.disabled = state !== "talking";
  if (state === "idle") showLevels({ caller: 0, agent: 0 });
}

function showLevels(peaks) {
  for (const who of ["caller", "agent"]) {
    byId(`${who}-level`).style.transform = `scaleX(${Math.sqrt(peaks[who])})`;
  }
}

export function offerAgents(agents) {
  const option = ({ name, model }) => el("option", { value: name }, `${name} (${model.split("/")[0]})`);
  byId("agent").replaceChildren(...agents.map(option));
}

export function hangUp(status = "You hung up.") {
  const ended = call;
  call = null;
  if (!ended) return;
  release(ended);
  show("idle", status);
}

function release({ context, microphone, socket }) {
  socket?.close(1000);
  microphone?.getTracks().forEach((track) => track.stop());
  if (context.state !== "closed") context.close();
}

async function dial() {
  if (!navigator.mediaDevices) return show("idle", "The microphone needs https, or localhost.");
  const mine = (call = { context: new AudioContext() });
  show("calling", "Calling…");
  try {
    mine.microphone = await navigator.mediaDevices.getUserMedia(MICROPHONE);
    await mine.context.audioWorklet.addModule("console/handset.js");
    if (call === mine) connect(mine);
  } catch (error) {
    if (call === mine) hangUp(MICROPHONE_ERRORS[error.name] ?? error.message);
  }
  if (call !== mine) release(mine); // hung up while the browser was asking for permission
}

function connect(mine) {
  const mono = { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] };
  const handset = new AudioWorkletNode(mine.context, "handset", mono);
  mine.context.createMediaStreamSource(mine.microphone).connect(handset).connect(mine.context.destination);
  const url = address("api/phone", { agent: byId("agent").value });
  const socket = (mine.socket = new WebSocket(url.href.replace(/^http/, "ws")));
  socket.binaryType = "arraybuffer";

  handset.port.onmessage = ({ data: { frame, peaks, mark } }) => {
    if (socket.readyState !== WebSocket.OPEN) return;
    if (socket.bufferedAmount > MOST_UNSENT_BYTES) return hangUp("The connection is too slow.");
    socket.send(frame ?? JSON.stringify({ type: "mark", name: mark }));
    if (peaks) showLevels(peaks);
  };
  socket.onmessage = ({ data }) => {
    const message = typeof data === "string" ? JSON.parse(data) : { type: "audio", audio: data };
    if (message.type === "call") {
      show("talking", "Connected. Speak over the agent to interrupt it.");
      location.hash = link(message);
    } else if (message.type === "ended") hangUp(`The call ended: ${words(message.reason)}.`);
    else if (message.type === "refused") hangUp(`The call was refused: ${words(message.reason)}.`);
    else handset.port.postMessage(message);
  };
  socket.onclose = () => call === mine && hangUp("The connection was lost.");
}

function press(name) {
  if (call?.socket?.readyState === WebSocket.OPEN) call.socket.send(JSON.stringify({ type: "key", name }));
}

byId("keypad").append(...[...KEYS].map((key) => el("button", { onclick: () => press(key) }, key)));
addEventListener("keydown", ({ key, target, repeat, ctrlKey, metaKey }) => {
  if ([...KEYS].includes(key) && !(repeat || ctrlKey || metaKey || target.matches("input"))) press(key);
});
byId("call").onclick = () => (call ? hangUp() : dial());
byId("mute").onclick = () => {
  const [track] = call.microphone.getAudioTracks();
  track.enabled = !track.enabled;
  byId("mute").ariaPressed = String(!track.enabled);
};
show("idle", byId("phone-status").textContent);
