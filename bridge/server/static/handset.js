// Runs on the audio thread. It plays the line's queue sample by sample, so a mark goes back when
// its audio has really been played, and a flush silences at once.

import { LINE_HZ, Resampler, decode, encode } from "./g711.js";

const FRAME_BYTES = 160;

class Handset extends AudioWorkletProcessor {
  #queue = []; // audio and marks; the bridge sends only a few seconds ahead
  #played = 0; // bytes of the queue's first item
  #queuedBytes = 0;
  #toSpeaker = [];
  #frame = [];
  #peaks = { caller: 0, agent: 0 };
  #up = new Resampler(LINE_HZ, sampleRate, (sample) => this.#toSpeaker.push(sample));
  #down = new Resampler(sampleRate, LINE_HZ, (sample) => this.#send(sample));

  constructor({ processorOptions: { mostQueuedS } }) {
    super();
    this.port.onmessage = ({ data: { type, audio, name } }) => {
      if (type === "flush" || this.#queuedBytes > mostQueuedS * LINE_HZ) this.#flush();
      if (type === "mark") this.#queue.push(name);
      if (type === "audio") {
        this.#queue.push(new Uint8Array(audio));
        this.#queuedBytes += audio.byteLength;
      }
    };
  }

  #flush() {
    this.#queue = [];
    this.#played = this.#queuedBytes = 0;
  }

  process([[microphone]], [[speaker]]) {
    for (let at = 0; at < speaker.length; at++) this.#down.take(microphone?.[at] ?? 0);
    while (this.#toSpeaker.length < speaker.length) this.#up.take(this.#nextSample());
    speaker.set(this.#toSpeaker.splice(0, speaker.length));
    return true;
  }

  #nextSample() {
    while (this.#queue.length) {
      const [first] = this.#queue;
      if (typeof first === "string") this.port.postMessage({ mark: first });
      else if (this.#played < first.length) return this.#measured("agent", decode(first[this.#played++]));
      this.#queue.shift();
      this.#queuedBytes -= this.#played;
      this.#played = 0;
    }
    return 0;
  }

  #send(sample) {
    if (this.#frame.push(encode(this.#measured("caller", sample))) < FRAME_BYTES) return;
    this.port.postMessage({ frame: Uint8Array.from(this.#frame), peaks: this.#peaks });
    this.#frame = [];
    this.#peaks = { caller: 0, agent: 0 };
  }

  #measured(who, sample) {
    this.#peaks[who] = Math.max(this.#peaks[who], Math.abs(sample));
    return sample;
  }
}

registerProcessor("handset", Handset);
