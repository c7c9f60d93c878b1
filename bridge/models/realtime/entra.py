"""Logging in to Azure with Microsoft Entra ID, in place of an API key."""

import re
from typing import Any, Self

from pydantic import ValidationInfo, model_validator

from bridge.legs.model import Fault
from bridge.models.base.login import LoginFailed, Token
from bridge.settings import Secret, Table, WrongKey, import_extra, variable

_VARIABLES = {key: f"AZURE_{key.upper()}" for key in ("tenant_id", "client_id", "client_secret")}
_HTTP_LIMITS = {"connection_timeout": 5, "read_timeout": 10, "retry_total": 0}  # `Login` retries
_NO_IDENTITY = (
    "no identity gave a token; set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, "
    "give this host a managed identity, or run az login"
)


class Entra(Table):
    """The `TokenSource` of a model on Azure: an app with a secret, or else this host's identity."""

    tenant_id: str | None = None
    client_id: str | None = None
    client_secret: Secret | None = None
    scope: str = "https://ai.azure.com/.default"

    def fetch(self) -> Token:
        from azure.core.exceptions import AzureError

        try:
            # A new credential each time, since an old one would answer from its cache.
            with self._credential() as credential:
                token = credential.get_token_info(self.scope)
        except (AzureError, ValueError) as error:
            raise self._failure(error) from None
        return Token(token.token, token.expires_on)

    def _credential(self) -> Any:
        from azure.identity import ClientSecretCredential, DefaultAzureCredential

        # Discovery asks Microsoft's public cloud about any authority that it does not know.
        options: dict[str, Any] = _HTTP_LIMITS | {"disable_instance_discovery": True}
        if self.tenant_id and self.client_id and self.client_secret:
            secret = self.client_secret.get_secret_value()
            return ClientSecretCredential(self.tenant_id, self.client_id, secret, **options)
        if self.tenant_id:
            options["workload_identity_tenant_id"] = self.tenant_id
        return DefaultAzureCredential(managed_identity_client_id=self.client_id, **options)

    def _failure(self, error: Exception) -> LoginFailed:
        """The library raises one class for a refusal and an outage; only the first has a code."""
        text = " ".join(str(error).split())
        if refusal := re.search(r"AADSTS\d+.*", text):
            return LoginFailed(Fault.BAD_KEY, refusal[0])
        return LoginFailed(Fault.UNREACHABLE, text if self.client_secret else _NO_IDENTITY)

    @model_validator(mode="before")
    @classmethod
    def _from_environment(cls, table: Any, info: ValidationInfo) -> Any:
        """The library would not see .env. A table that names an identity takes no part of one."""
        if not isinstance(table, dict) or table.keys() & _VARIABLES.keys():
            return table
        return table | {k: value for k, v in _VARIABLES.items() if (value := variable(v, info))}

    @model_validator(mode="after")
    def _can_log_in(self) -> Self:
        import_extra("azure.identity", "azure")
        for key in ("tenant_id", "client_id") if self.client_secret else ():
            if not getattr(self, key):
                raise WrongKey(key, f"is missing; a client secret needs it ({_VARIABLES[key]})")
        return self


def with_entra(table: Any, *, has_token: bool = False) -> Any:
    """Gives a model's table that has `auth = "entra"` its `entra`, unless it brings a token."""
    if not isinstance(table, dict):
        return table
    if table.get("auth") != "entra":
        if "entra" in table:
            raise WrongKey("entra", 'is used only with auth = "entra"; add that, or remove it')
        return table
    return table if has_token else {"entra": {}} | table
