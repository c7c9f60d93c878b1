"""Gemini on Vertex AI: its address, its model paths and its login."""

from typing import Annotated, Any, Self

from pydantic import ValidationInfo, model_validator

from bridge.models.base.login import Token
from bridge.settings import ConfigPath, Table, blaming, import_extra, read_text, shaped, variable

DEFAULT_MODEL = "gemini-live-2.5-flash"
_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_PATH = "/ws/google.cloud.aiplatform.v1beta1.LlmBidiService/BidiGenerateContent"
_HOSTS = {  # any other location is a region
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}

_Project = Annotated[str, shaped(r"[a-z0-9][a-z0-9.:-]*", 'must be an id, such as "my-project"')]
_Location = Annotated[
    str, shaped(r"[a-z][a-z0-9-]*", 'must be "global", or a region such as "europe-west4"')
]


class Vertex(Table):
    """A Google Cloud project, and the `TokenSource` of its sessions."""

    project: _Project
    location: _Location = "global"
    credentials_file: ConfigPath | None = None

    @property
    def url(self) -> str:
        host = _HOSTS.get(self.location, f"{self.location}-aiplatform.googleapis.com")
        return f"wss://{host}{_PATH}"

    def model_path(self, name: str) -> str:
        if name.startswith(("projects/", "models/")):
            return name
        if not name.startswith("publishers/"):
            publisher, _, model = name.rpartition("/")
            name = f"publishers/{publisher or 'google'}/models/{model}"
        return f"projects/{self.project}/locations/{self.location}/{name}"

    def fetch(self) -> Token:
        from bridge.models.gemini.google_auth import fetch_token

        return fetch_token(self.credentials_file)

    @model_validator(mode="before")
    @classmethod
    def _file_from_environment(cls, table: Any, info: ValidationInfo) -> Any:
        """The library would not see a variable that is set in .env."""
        file = variable(_FILE_VARIABLE, info)
        return {"credentials_file": file} | table if file and isinstance(table, dict) else table

    @model_validator(mode="after")
    def _can_log_in(self) -> Self:
        import_extra("bridge.models.gemini.google_auth", "vertex")
        if self.credentials_file:
            with blaming("credentials_file"):
                read_text(self.credentials_file)
        return self
