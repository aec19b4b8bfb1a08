"""JSON over HTTP to one server, and to no other place."""

import json
import os
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from rlnn_core.errors import ConfigError, SamplerError

API_KEY = "RLNN_SAMPLER_API_KEY"


class UnavailableError(SamplerError):
    """It may pass: the server is slow, has died, or has restarted without the weights."""


class NotFoundError(UnavailableError):
    pass


class Connection:
    """It uses no proxy and follows no redirect, either of which would be shown the key."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self._parts = url, timeout, urlsplit(url)

    @property
    def _key(self) -> str:
        """Never held, so that no pickle of this has it."""
        key = os.environ.get(API_KEY, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{API_KEY} must be one line of ASCII")
        return key

    def call(self, path: str, body: object = None) -> Any:
        """A POST of `body`, or else a GET. An answer that is not JSON is given as None."""
        parts, headers = self._parts, {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        link = kind(parts.netloc, timeout=self.timeout)
        target = parts.path.rstrip("/").removesuffix("/v1") + path
        try:
            sent = None if body is None else json.dumps(body)
            link.request("GET" if body is None else "POST", target, sent, headers)
            response = link.getresponse()
            content = response.read()
        except TimeoutError:
            raise UnavailableError(f"{path} took over sampler_timeout={self.timeout:g} s") from None
        except (OSError, HTTPException) as error:
            raise UnavailableError(f"{path} got no answer: {self._shown(repr(error))}") from None
        finally:
            link.close()
        if response.status != HTTPStatus.OK:
            raise self._refusal(path, response.status, content)
        is_json = "json" in response.headers.get("Content-Type", "")
        try:
            return json.loads(content) if is_json and content else None
        except ValueError:
            raise UnavailableError(f"{path} answered with broken JSON") from None

    def _refusal(self, path: str, status: int, content: bytes) -> SamplerError:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return SamplerError(f"{self.url} refuses {path} ({status}); set {API_KEY} to its key")
        said = f"{path} answered {status}: {self._shown(content.decode(errors='replace'))}"
        if status == HTTPStatus.NOT_FOUND:
            return NotFoundError(said)
        may_pass = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (408, 429)
        return UnavailableError(said) if may_pass else SamplerError(f"at {self.url}, {said}")

    def _shown(self, text: str) -> str:
        """A server may repeat a request's headers."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]
