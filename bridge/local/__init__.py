"""A voice agent on the CPU: a recogniser, a chat model and a voice, in a process of their own.

Only `recogniser`, `voice`, `chat`, `conversion` and `files` import the optional extra.
"""

import os

# Both libraries read these when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
