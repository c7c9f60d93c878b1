"""Microsoft Entra ID's token endpoint, and that of an App Service's managed identity."""

import contextlib
import ssl
import time

import trustme
from aiohttp import web

from tests.support import http_server

TENANT, CLIENT, SECRET = "made-up-tenant", "made-up-client", "made-up-client-secret"


class FakeEntra:
    def __init__(self):
        self.complaints = []
        self.tokens = []  # all that it has issued
        self.requests = []  # the fields of each
        self.lasts_s = 3600
        self.is_down = False
        self.certificate_authority = trustme.CA()

    @contextlib.asynccontextmanager
    async def running(self):
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.certificate_authority.issue_cert("127.0.0.1").configure_cert(tls)
        async with (
            http_server(self.handle_app, tls) as self.address,
            http_server(self.handle_host) as self.host_address,
        ):
            yield self

    def issue(self, fields, **more):
        if self.is_down:
            return web.Response(status=503)
        self.requests.append(dict(fields))
        self.tokens.append(f"made-up-token-{len(self.tokens)}")
        return web.json_response({"token_type": "Bearer", "access_token": self.tokens[-1], **more})

    async def handle_app(self, request):
        root = f"https://{self.address}/{TENANT}"
        if request.path == f"/{TENANT}/v2.0/.well-known/openid-configuration":
            endpoints = {"authorization_endpoint": f"{root}/oauth2/v2.0/authorize"}
            endpoints |= {"token_endpoint": f"{root}/oauth2/v2.0/token", "issuer": f"{root}/v2.0"}
            return web.json_response(endpoints)
        if request.path != f"/{TENANT}/oauth2/v2.0/token":
            return web.Response(status=404)
        form = await request.post()
        expected = ["client_credentials", CLIENT, SECRET]
        if [form.get(key) for key in ("grant_type", "client_id", "client_secret")] != expected:
            why = "AADSTS7000215: The client secret is not valid."
            refusal = {"error": "invalid_client", "error_description": why}
            return web.json_response(refusal, status=401)
        return self.issue(form, expires_in=self.lasts_s)

    async def handle_host(self, request):
        if request.headers.get("X-IDENTITY-HEADER") != SECRET:
            return web.Response(status=401)
        return self.issue(request.query, expires_on=str(int(time.time() + self.lasts_s)))
