"""Access tokens from `google-auth`. It needs the `vertex` extra."""

import ssl
from datetime import UTC
from pathlib import Path
from typing import Any

import google.auth
import requests
from google.auth import exceptions
from google.auth.credentials import with_scopes_if_required
from google.auth.transport.requests import Request

from bridge.legs.model import Fault
from bridge.models.base.login import FETCH_TIMEOUT_S, LoginFailed, Token

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class _Session(requests.Session):
    """Has our deadline, and trusts the certificates that our other connections trust."""

    def request(self, *args: Any, **options: Any) -> requests.Response:
        trusted = ssl.get_default_verify_paths()
        options["verify"] = trusted.cafile or trusted.capath or True
        options["timeout"] = min(options.get("timeout") or FETCH_TIMEOUT_S, FETCH_TIMEOUT_S)
        response = super().request(*args, **options)
        if response.status_code >= 500 or response.status_code == 429:  # an outage, not a refusal
            raise requests.HTTPError(f"HTTP {response.status_code}")
        return response


def fetch_token(credentials_file: Path | None) -> Token:
    """Blocks. The credentials are read each time, so a rotated key needs no reload."""
    try:
        with _Session() as session:
            credentials = _refreshed(credentials_file, Request(session))
    except exceptions.GoogleAuthError as error:
        is_outage = any(isinstance(e, exceptions.TransportError) for e in (error, error.__cause__))
        fault = Fault.UNREACHABLE if is_outage or error.retryable else Fault.BAD_KEY
        raise LoginFailed(fault, str(error.args[0])) from None  # the rest may quote a token
    billed_to = credentials.quota_project_id
    return Token(
        credentials.token,
        credentials.expiry.replace(tzinfo=UTC).timestamp(),
        {"x-goog-user-project": billed_to} if billed_to else {},
    )


def _refreshed(credentials_file: Path | None, request: Request) -> Any:
    if credentials_file:
        found, _ = google.auth.load_credentials_from_file(  # type: ignore[no-untyped-call]
            credentials_file, request=request
        )
    else:
        found, _ = google.auth.default(request=request)
    credentials = with_scopes_if_required(found, _SCOPES)  # type: ignore[no-untyped-call]
    credentials.refresh(request)
    return credentials
