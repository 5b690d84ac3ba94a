"""Where a client's requests go, by which proxy, and with which certificates."""

import os
import ssl
import urllib.request
from dataclasses import dataclass

import httpx

from gradwire._files import FilePath
from gradwire.errors import Invalid

DEFAULT_URL = "http://127.0.0.1:8750"


def url_of(given: str | None) -> httpx.URL:
    text = (given or os.environ.get("GRADWIRE_URL") or DEFAULT_URL).strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise Invalid(f"the server's address cannot be read: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise Invalid(f"the server's address looks like {DEFAULT_URL}; a key goes in `api_key`")
    return url


def proxy_for(url: httpx.URL) -> str | None:
    if url.host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


@dataclass(frozen=True)
class Certificates:
    """The authority to trust, and this client's own certificate and key."""

    ca_file: FilePath | None
    cert_file: FilePath | None
    key_file: FilePath | None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise Invalid("key_file needs cert_file")

    def context(self) -> ssl.SSLContext:
        context = self._trusting()
        if not self.cert_file:
            return context
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise Invalid(
                f"cannot load cert_file {self.cert_file} with key_file {self.key_file or self.cert_file}: "
                f"{error.strerror}; they must be a PEM certificate and its key, with no passphrase"
            ) from None
        return context

    def _trusting(self) -> ssl.SSLContext:
        try:
            if self.ca_file:
                return ssl.create_default_context(cafile=self.ca_file)
            return httpx.create_ssl_context()
        except OSError as error:
            source = f"ca_file {self.ca_file}" if self.ca_file else "the system's trusted certificates"
            raise Invalid(f"cannot load {source}: {error.strerror}") from None
