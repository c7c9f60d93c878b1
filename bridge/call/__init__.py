"""The rules of one call. No sockets and no vendor names; time comes from the loop passed in.

`line.py` and `model.py` say what a call needs of its two legs, and `call.py` joins them.
"""
