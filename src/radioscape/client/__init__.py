"""The Python client of a running platform."""

from radioscape.client.client import Client
from radioscape.client.connection import ServerError, Tls

__all__ = ["Client", "ServerError", "Tls"]
