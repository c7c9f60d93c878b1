"""Asterisk, through chan_websocket or AudioSocket."""
