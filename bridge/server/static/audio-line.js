// Joins the speaker, and a microphone if there is one, to a socket that carries 8 kHz µ-law.

import { NO_ANSWER, address, request } from "./api.js";

const MOST_UNSENT_BYTES = 40_000; // five seconds
const STALLED_AFTER_S = 4;
const LOST_AFTER_S = 30;
const MONO = { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] };
const MICROPHONE = { audio: { channelCount: 1, echoCancellation: true } };
const MICROPHONE_ERRORS = {
  NotAllowedError: "Allow this page to use the microphone, then try again.",
  NotFoundError: "No microphone was found. Plug one in, then try again.",
  NotReadableError: "The microphone cannot be opened. Close other programs that use it, then try again.",
};
const UNREACHABLE = `${NO_ANSWER} See that it is running, then try again.`;
const NO_SOCKET = "The bridge answers, but no WebSocket reaches it. See that your proxy passes them on.";

/**
 * Make one in answer to a click, or the browser keeps it silent. `on` has the handlers:
 * `message`, for the socket's JSON; `trouble`, with a sentence, or "" once it has passed;
 * `microphoneLost`; `lost`, with a sentence; and optionally `levels` and `second`.
 * After `lost` or `close`, nothing is open and no handler is called.
 */
export class AudioLine {
  #context = new AudioContext();
  #on;
  #handset;
  #socket;
  #microphone; // { track, source }
  #watchdog;
  #silentS = 0;
  isClosed = false;
  isSending = true;

  constructor(on) {
    this.#on = on;
  }

  /** `mostQueuedS` bounds how far the speaker may fall behind a bridge that sends in real time. */
  async prepare(mostQueuedS = Infinity) {
    await this.#context.audioWorklet.addModule("console/handset.js").catch(() => {
      throw new Error(UNREACHABLE);
    });
    if (this.isClosed) return;
    this.#handset = new AudioWorkletNode(this.#context, "handset", {
      ...MONO,
      processorOptions: { mostQueuedS },
    });
    this.#handset.connect(this.#context.destination);
    this.#handset.port.onmessage = ({ data }) => this.#onHandset(data);
  }

  async openMicrophone() {
    if (this.isClosed) return;
    const stream = await navigator.mediaDevices.getUserMedia(MICROPHONE).catch((error) => {
      throw new Error(MICROPHONE_ERRORS[error.name] ?? `The microphone cannot be opened: ${error.message}`);
    });
    const [track] = stream.getAudioTracks();
    if (this.isClosed) return track.stop(); // while the browser was asking for permission
    this.#microphone = { track, source: this.#context.createMediaStreamSource(stream) };
    this.#microphone.source.connect(this.#handset);
    track.onended = () => this.#microphone?.track === track && this.#on.microphoneLost();
  }

  closeMicrophone() {
    this.#microphone?.track.stop();
    this.#microphone?.source.disconnect();
    this.#microphone = null;
  }

  set isMuted(isMuted) {
    this.#microphone.track.enabled = !isMuted;
  }

  connect(path, query) {
    if (this.isClosed) return;
    const socket = (this.#socket = new WebSocket(address(path, query).href.replace(/^http/, "ws")));
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => this.#onSocket(data);
    socket.onclose = () => this.#explainFailure().then((why) => this.#lose(why));
    socket.onopen = () => (socket.onclose = () => this.#lose("The connection to the bridge was lost."));
    this.#watchdog = setInterval(() => this.#onSecond(), 1000);
  }

  send(message) {
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    this.#socket.send(message instanceof Uint8Array ? message : JSON.stringify(message));
  }

  close() {
    if (this.isClosed) return;
    this.isClosed = true;
    clearInterval(this.#watchdog);
    if (this.#socket) this.#socket.onopen = this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket?.close(1000);
    this.closeMicrophone();
    this.#context.close();
  }

  #lose(why) {
    if (this.isClosed) return;
    this.close();
    this.#on.lost(why);
  }

  /** A page is not told why a socket did not open. */
  #explainFailure() {
    return request("GET", "api/agents").then(
      () => NO_SOCKET,
      (error) => (error.status ? error.message : UNREACHABLE),
    );
  }

  #onSocket(data) {
    if (this.#silentS >= STALLED_AFTER_S) this.#on.trouble("");
    this.#silentS = 0;
    const message = typeof data === "string" ? JSON.parse(data) : { type: "audio", audio: data };
    if (["audio", "mark", "flush"].includes(message.type)) this.#handset.port.postMessage(message);
    else this.#on.message(message);
  }

  #onHandset({ frame, peaks, mark }) {
    if (this.isClosed) return;
    if (this.#socket?.bufferedAmount > MOST_UNSENT_BYTES) {
      return this.#lose("The connection to the bridge is too slow.");
    }
    if (!frame) return this.send({ type: "mark", name: mark });
    if (this.isSending) this.send(frame);
    this.#on.levels?.(peaks);
  }

  // Counted, and not read from a clock: a tab that slept has not been ignored for that long.
  #onSecond() {
    this.#on.second?.();
    this.#silentS++;
    if (this.#silentS >= LOST_AFTER_S) this.#lose(UNREACHABLE);
    else if (this.#silentS >= STALLED_AFTER_S)
      this.#on.trouble("The bridge has stopped answering. Waiting for it…");
    else if (this.#microphone?.track.muted)
      this.#on.trouble("The microphone gives no sound. It may be switched off.");
    else this.#on.trouble("");
  }
}

/** Why this page can have no `AudioLine`, if it cannot. */
export const lackOfAudio = () =>
  !isSecureContext && "Sound needs https, or localhost. Open the console there.";
