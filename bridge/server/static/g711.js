// Between a sound card's samples and 8 kHz µ-law.

export const LINE_HZ = 8000;
const BIAS = 132;
const CUTOFF_HZ = 3600;
const REACH_S = 0.002; // half of the filter's length, and so its delay
const KERNEL_STEPS = 4096;

export function encode(sample) {
  const size = Math.min(Math.round(Math.abs(sample) * 32768), 32635) + BIAS;
  const exponent = 24 - Math.clz32(size);
  return ~((sample < 0 ? 0x80 : 0) | (exponent << 4) | ((size >> (exponent + 3)) & 15)) & 0xff;
}

export function decode(code) {
  const bits = ~code & 0xff;
  const size = ((((bits & 15) << 3) + BIAS) << ((bits >> 4) & 7)) - BIAS;
  return (bits & 0x80 ? -size : size) / 32768;
}

// One side of a sinc in a Hann window.
const KERNEL = Float32Array.from({ length: KERNEL_STEPS + 1 }, (_, step) => {
  const angle = 2 * Math.PI * CUTOFF_HZ * REACH_S * (step / KERNEL_STEPS);
  return (step ? Math.sin(angle) / angle : 1) * Math.cos((Math.PI / 2) * (step / KERNEL_STEPS)) ** 2;
});

/** Our own, because Firefox joins a microphone only to a context that runs at the card's rate. */
export class Resampler {
  #recent = new Float32Array(2048); // a ring, long enough for a card at 384 kHz
  #taken = 0;
  #given = 0;

  constructor(fromHz, toHz, give) {
    Object.assign(this, { fromHz, toHz, give, reach: REACH_S * fromHz });
  }

  take(sample) {
    const { fromHz, toHz, reach } = this;
    const size = this.#recent.length;
    this.#recent[this.#taken++ % size] = sample;
    for (let centre; (centre = (this.#given * fromHz) / toHz) + reach < this.#taken; this.#given++) {
      let sum = 0;
      for (let at = Math.max(0, Math.ceil(centre - reach)); at <= centre + reach; at++) {
        sum += this.#recent[at % size] * KERNEL[Math.round((Math.abs(at - centre) / reach) * KERNEL_STEPS)];
      }
      this.give((sum * 2 * CUTOFF_HZ) / fromHz);
    }
  }
}
