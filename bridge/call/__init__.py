"""The rules of one call. No sockets and no vendor names; time comes from the loop passed in.

`bridge.legs` says what a call needs of its two legs, and `call.py` joins them.
"""
