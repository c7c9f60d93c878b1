"""The rig's end of a WebSocket."""

from binascii import b2a_base64
from functools import lru_cache

import orjson
from picows import WSListener, WSMsgType


@lru_cache(maxsize=4096)
def base64(audio):
    return b2a_base64(audio, newline=False)


class Socket(WSListener):
    open = False
    _partial = b""

    def on_open(self):
        pass

    def send(self, message):
        self.socket.send(WSMsgType.TEXT, orjson.dumps(message))

    def send_text(self, text):
        self.socket.send(WSMsgType.TEXT, text)

    def send_binary(self, data):
        self.socket.send(WSMsgType.BINARY, data)

    def on_ws_connected(self, transport):
        self.socket, self.open = transport, True
        self.on_open()

    def on_ws_disconnected(self, transport):
        self.open = False

    def on_ws_frame(self, transport, frame):
        if frame.msg_type == WSMsgType.CLOSE:
            transport.send_close(frame.get_close_code())
            transport.disconnect()
        elif frame.msg_type == WSMsgType.BINARY:
            self.on_binary(frame.get_payload_as_bytes())
        elif frame.msg_type in (WSMsgType.TEXT, WSMsgType.CONTINUATION):
            self._partial += frame.get_payload_as_bytes()
            if frame.fin:
                message, self._partial = orjson.loads(self._partial), b""
                self.on_json(message)
