"""One call: its state, its rules and its audio. No sockets and no vendor names.

Start with `call.py`, then `state.py`. `bridge.legs` says what a call needs of its two legs.
"""
