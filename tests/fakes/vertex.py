"""Gemini Live on Vertex AI, and the token endpoint that a service account logs in at."""

import contextlib
import json
from functools import cache

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.fakes.gemini import FakeGemini
from tests.support import http_server

PATH = "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
PROJECT = "made-up-project"


@cache
def private_key():
    return rsa.generate_private_key(65537, 2048)


class FakeVertex(FakeGemini):
    model_prefix, setup_complete = f"projects/{PROJECT}/locations/", {"sessionId": "5e55"}

    def __init__(self):
        super().__init__()
        self.tokens = []  # all that it has given
        self.token_lifetime_s = 3600
        self.token_refusal = None  # an HTTP status and a body

    @contextlib.asynccontextmanager
    async def running(self, tls=None):
        async with http_server(self._give_token) as self.token_address, super().running(tls):
            yield self

    def write_credentials(self, path, **more):
        pem = private_key().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {"type": "service_account", "client_email": "phone@example.com"}
        account |= {"project_id": PROJECT, "private_key": pem.decode()}
        account["token_uri"] = f"http://{self.token_address}/token"
        path.write_text(json.dumps(account | more))
        self.credentials_file = str(path)

    def table(self):
        vertex = {"project": PROJECT, "credentials_file": self.credentials_file}
        return {"provider": "gemini", "url": f"ws://{self.address}{PATH}", "vertex": vertex}

    def check_request(self, request):
        assert request.headers["Authorization"].removeprefix("Bearer ") in self.tokens
        assert "x-goog-api-key" not in request.headers
        assert request.path.endswith(PATH) and not request.query

    async def _give_token(self, request):
        if self.token_refusal:
            status, body = self.token_refusal
            return web.Response(status=status, text=body)
        form = await request.post()
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        key = jwt.Key.load(private_key().public_key(), "RS256")
        audience = "https://oauth2.googleapis.com/token"
        claims = jwt.decode(form["assertion"], key, ["RS256"], audience=audience)
        assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
        self.tokens.append(f"ya29.made-up-{len(self.tokens)}")
        token = {"access_token": self.tokens[-1], "expires_in": self.token_lifetime_s}
        return web.json_response(token | {"token_type": "Bearer"})
