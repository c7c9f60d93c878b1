"""The sound of ringing. Vonage plays a caller none unless it is given a file."""

import io
from functools import cache

import numpy as np
import soundfile
from aiohttp import web

_RATE_HZ = 8000
_PITCHES_HZ, _ON_S, _PERIOD_S = (440, 480), 2, 6  # North America's


@cache
def _wav() -> bytes:
    time_s = np.arange(_PERIOD_S * _RATE_HZ) / _RATE_HZ
    tone = sum(np.sin(2 * np.pi * pitch_hz * time_s) for pitch_hz in _PITCHES_HZ)
    file = io.BytesIO()
    soundfile.write(file, 0.08 * tone * (time_s < _ON_S), _RATE_HZ, "PCM_16", format="WAV")
    return file.getvalue()


async def serve(request: web.Request) -> web.Response:
    return web.Response(body=_wav(), content_type="audio/wav")
