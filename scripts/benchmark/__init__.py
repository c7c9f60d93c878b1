"""Measures bridges from the outside. docs/performance.md explains the calls and the figures.

One process plays the carrier and the model, on loopback only, so every delay is read off one clock.
caller.wav is "one-moment-please" from Asterisk's core sounds, by Allison Smith, CC BY-SA 3.0.
"""

import warnings

warnings.filterwarnings("ignore", "'audioop' is deprecated", DeprecationWarning)
