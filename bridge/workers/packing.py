"""A checked config as bytes, so that every worker gets the same one whatever is on disk by then."""

import importlib
import io
import pickle
import sys
from functools import partial
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from bridge.config import Config, ConfigError
from bridge.settings import Table
from bridge.tools.importing import Function, import_function


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        match value:
            case Table():  # what it has cached, such as a TLS context, may not pickle
                state, fields = value.__getstate__(), type(value).model_fields
                cached = [name for name in vars(value) if name not in fields]
                state["__dict__"] = {name: vars(value)[name] for name in fields}
                return _table, (type(value), state, cached)
            case Function():
                return partial(import_function, is_reload=False), (value.path, value.folder)
            case RSAPrivateKey():
                form = serialization.Encoding.DER, serialization.PrivateFormat.PKCS8
                return _private_key, (value.private_bytes(*form, serialization.NoEncryption()),)
            case Ed25519PublicKey():
                return Ed25519PublicKey.from_public_bytes, (value.public_bytes_raw(),)
        return NotImplemented


def _private_key(der: bytes) -> object:
    return serialization.load_der_private_key(der, None)


def _table(kind: type[Table], state: dict[str, Any], cached: list[str]) -> Table:
    table = kind.__new__(kind)
    table.__setstate__(state)
    for name in cached:
        getattr(table, name)  # now, so that no call pays for it
    return table


def pack(config: Config) -> bytes:
    """With the places in which a user's own modules were found. Raises `ConfigError`."""
    packer = _Packer(packed := io.BytesIO())
    try:
        pickle.dump(sys.path, packed)
        packer.dump(config)
    except (pickle.PicklingError, TypeError) as error:
        advice = "keep only plain values in a provider's settings, and the rest in its session"
        raise ConfigError(f"the config cannot be sent to workers ({error}); {advice}") from None
    return packed.getvalue()


def unpack(packed: bytes) -> Config:
    """It blocks, and can fail: Python code and SIP's certificates still come from their files."""
    stream = io.BytesIO(packed)
    sys.path[:] = dict.fromkeys([*pickle.load(stream), *sys.path])
    importlib.invalidate_caches()
    try:
        config: Config = pickle.load(stream)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    except Exception as error:
        raise ConfigError(f"a worker's import failed: {type(error).__name__}: {error}") from None
    return config
