"""Model files, from a folder or by name from the Hugging Face hub."""

import logging
import sys
from pathlib import Path

import huggingface_hub
import onnxruntime
from huggingface_hub import constants

from bridge.echo.responder import ResponderError

logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own

# Mirrors advise a timeout of decades, which is more than a socket takes.
_MAX_METADATA_WAIT_S = 3600
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_METADATA_WAIT_S)


def model_file(source: str, name: str) -> Path:
    """What is in the hub's cache is used as it is, so a later start needs no network."""
    if Path(source).is_dir():
        if not (path := Path(source, name)).is_file():
            raise ResponderError(f"{source} has no {name}")
        return path
    try:
        if not isinstance(found := huggingface_hub.try_to_load_from_cache(source, name), str):
            print(f"Downloading {name} of {source} ...", file=sys.stderr)
            found = huggingface_hub.hf_hub_download(source, name)
    except (OSError, ValueError) as error:
        raise ResponderError(
            f"cannot download {name} of {source} ({type(error).__name__}); "
            "check the name and the network, or give a folder"
        ) from None
    return Path(found)


def onnx_model(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # it would keep the peak of the longest turn for ever
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
