"""Subscription to an MQTT topic, with the broker's address from a URL and credentials from the environment."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode
from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from radioscape.errors import InputError, UnavailableError
from radioscape.tracking.live.listener import MAX_LINE_BYTES, ReceiveQueue
from radioscape.tracking.reading import Tally

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_S = 10
_RESPONSE_TIMEOUT_S = 10
_MAX_RECONNECT_DELAY_S = 4
_CREDENTIAL_REASONS = ("Bad user name or password", "Not authorized", "Client identifier not valid")


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    topic: str
    has_tls: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse an mqtt:// or mqtts:// `url`. Error messages omit it, because it may contain a password."""
        if "@" in url:
            raise InputError(
                "give MQTT credentials in RADIOSCAPE_MQTT_USERNAME and RADIOSCAPE_MQTT_PASSWORD, not in the URL; "
                "write an @ in a topic as %40"
            )
        try:
            parsed_url = urlsplit(url, allow_fragments=False)  # since # is a wildcard
            port = _DEFAULT_PORTS[parsed_url.scheme] if parsed_url.port is None else parsed_url.port
            topic = unquote(parsed_url.path[1:])
            if (
                parsed_url.scheme in _DEFAULT_PORTS
                and parsed_url.hostname
                and port
                and not parsed_url.query
                and _is_valid_topic_filter(topic)
            ):
                return cls(parsed_url.hostname, port, topic, parsed_url.scheme == "mqtts")
        except (ValueError, KeyError):
            pass
        raise InputError(
            "an MQTT source is mqtt://HOST[:PORT]/TOPIC or mqtts://HOST[:PORT]/TOPIC; "
            "in the topic, + matches one level and a final # matches all remaining levels"
        )


def _is_valid_topic_filter(topic: str) -> bool:
    levels = topic.split("/")
    has_embedded_wildcard = any(len(level) > 1 and ("+" in level or "#" in level) for level in levels)
    return bool(topic) and topic.isprintable() and not has_embedded_wildcard and "#" not in levels[:-1]


class MqttCredentials(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RADIOSCAPE_MQTT_", env_ignore_empty=True)

    client_id: str = ""  # if empty, the broker assigns one
    username: str | None = None
    password: SecretStr | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def create_tls_context(self) -> ssl.SSLContext:
        variable_names = "RADIOSCAPE_MQTT_CA_FILE"
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            variable_names = "RADIOSCAPE_MQTT_CERT_FILE and RADIOSCAPE_MQTT_KEY_FILE"
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            raise InputError(f"{variable_names}: {error.strerror}") from None
        return context


@contextmanager
def listen_to_topic(url: str, queue: ReceiveQueue, tally: Tally) -> Iterator[None]:
    """Subscribe to `url`, and put messages in `queue`. The first connection must succeed; later ones are retried."""
    address = BrokerAddress.parse(url)
    credentials = MqttCredentials()
    client = Client(CallbackAPIVersion.VERSION2, credentials.client_id)
    if credentials.username:
        password = credentials.password.get_secret_value() if credentials.password else None
        client.username_pw_set(credentials.username, password)
    if address.has_tls:
        client.tls_set_context(credentials.create_tls_context())
    client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_S)
    subscription = _Subscription(url, address.topic, queue, tally)
    client.on_connect = subscription.on_connect
    client.on_disconnect = subscription.on_disconnect
    client.on_subscribe = subscription.on_subscribe
    client.on_message = subscription.on_message
    try:
        client.connect(address.host, address.port, _KEEPALIVE_S)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"{url}: cannot connect: {getattr(error, 'strerror', None) or error}") from None
    client.loop_start()
    try:
        if not subscription.response_event.wait(_RESPONSE_TIMEOUT_S):
            raise UnavailableError(f"{url}: no MQTT broker responded within {_RESPONSE_TIMEOUT_S} s")
        yield
    finally:
        client.on_disconnect = None
        client.disconnect()
        client.loop_stop()


class _Subscription:
    """The MQTT client's callbacks, which run on paho's network thread."""

    def __init__(self, url: str, topic: str, queue: ReceiveQueue, tally: Tally) -> None:
        self._url = url
        self._topic = topic
        self._queue = queue
        self._tally = tally
        self.response_event = threading.Event()
        self._is_subscribed = False

    def on_connect(self, client: Client, _: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        if not reason.is_failure:
            client.subscribe(self._topic, qos=1)  # on every connection, because a new session has no subscriptions
        elif str(reason) in _CREDENTIAL_REASONS:
            hint = "check RADIOSCAPE_MQTT_USERNAME, RADIOSCAPE_MQTT_PASSWORD and RADIOSCAPE_MQTT_CLIENT_ID"
            self._fail(InputError(f"{self._url}: the broker rejected the connection; {hint}"))
        elif not self.response_event.is_set():
            self._fail(UnavailableError(f"{self._url}: the broker returned an error: {reason}"))

    def on_subscribe(self, client: Client, _: Any, mid: int, reasons: list[ReasonCode], properties: Any) -> None:
        if reasons[0].is_failure:
            self._fail(InputError(f"{self._url}: the broker rejected the subscription"))
        elif self.response_event.is_set():
            self._queue.pending_warnings.append("the broker has reconnected")
        self._is_subscribed = not reasons[0].is_failure
        self.response_event.set()

    def on_disconnect(self, client: Client, _: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        if not self.response_event.is_set():
            hint = "it may need mqtts://, or a client certificate"
            self._fail(UnavailableError(f"{self._url}: the broker closed the connection; {hint}"))
        elif self._is_subscribed:
            self._is_subscribed = False
            self._queue.pending_warnings.append("the broker has disconnected; retrying")

    def on_message(self, client: Client, _: Any, message: MQTTMessage) -> None:
        if message.retain:  # published before the subscription, so its age is unknown
            self._tally.retained += 1
        elif len(message.payload) > MAX_LINE_BYTES:
            self._tally.record_error(f"a message has more than {MAX_LINE_BYTES:,} bytes")
        else:
            self._queue.put(bytes(message.payload))

    def _fail(self, error: Exception) -> None:
        self._queue.close(error)
        self.response_event.set()
