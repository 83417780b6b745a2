"""Where a server or a tracker listens."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from tuner.errors import InputError


@dataclass(frozen=True)
class Endpoint:
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


@dataclass(frozen=True)
class Address:
    """An rpc:// or tracker:// address.

    `key` picks among a tracker's servers, or is the one that a lone server was started with.
    """

    scheme: str
    endpoint: Endpoint
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.endpoint}{'/' * bool(self.key)}{self.key}"


def parse_address(text: str) -> Address:
    scheme, _, rest = text.strip().partition("://")
    place, _, key = rest.partition("/")
    scheme, key, endpoint = scheme.lower(), unquote(key.strip("/")), parse_endpoint(place)
    if "@" in rest:
        raise InputError("RPC takes no user or password; leave them out of --device")
    if scheme not in ("rpc", "tracker") or endpoint is None or not is_key(key or "none"):
        raise InputError(
            f"--device {text!r} is not an address; write rpc://HOST:PORT or tracker://HOST:PORT/KEY"
        )
    if scheme == "tracker" and not key:
        raise InputError(f"--device {text!r} names no key; write tracker://{endpoint}/KEY")
    return Address(scheme, endpoint, key)


def parse_endpoint(text: str) -> Endpoint | None:
    """From HOST:PORT, or None if the text is something else."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text and "@" not in text:
            return Endpoint(parts.hostname, parts.port)
    except ValueError:
        pass
    return None


def is_key(text: str) -> bool:
    """A greeting is split at spaces, so a key can have none."""
    return text.isprintable() and text.split() == [text]
