"""Settings, from RADIOSCAPE_* variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from radioscape.errors import InputError
from radioscape.rpc.common import DEFAULT_PORT, is_loopback


def _validate_readable_file(path: Path) -> Path:
    """Return `path` if it is a readable file. Pydantic's FilePath can echo the value, which may be a pasted key."""
    if not (os.access(path, os.R_OK) and path.is_file()):
        raise ValueError("it must be the path of a file that this user can read")
    return path


_ReadableFile = Annotated[Path, AfterValidator(_validate_readable_file)]
_Port = Annotated[int, Field(ge=0, le=65535)]
_PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_PositiveInt = Annotated[int, Field(ge=1)]
MIN_TOKEN_LENGTH = 16


class Settings(BaseSettings):
    """The services' settings, which docs/reference/settings.md describes."""

    model_config = SettingsConfigDict(env_prefix="RADIOSCAPE_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: _Port = DEFAULT_PORT
    http_port: _Port = DEFAULT_PORT + 1
    health_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    drain_s: _PositiveFloat = 10

    read_token: SecretStr = SecretStr("")
    write_token: SecretStr = SecretStr("")
    admin_token: SecretStr = SecretStr("")
    tls_cert: _ReadableFile | None = None
    tls_key: _ReadableFile | None = None
    tls_client_ca: _ReadableFile | None = None

    redis_url: SecretStr = SecretStr("redis://127.0.0.1:6379")
    redis_password: SecretStr = SecretStr("")
    redis_ca: _ReadableFile | None = None
    redis_cert: _ReadableFile | None = None
    redis_key: _ReadableFile | None = None
    redis_log_dir: Path | None = None

    max_sensors: _PositiveInt = 256
    max_calls: _PositiveInt = 512
    max_calls_per_s: _PositiveFloat = 500
    max_messages_per_s: _PositiveFloat = 5000
    live_queue_mb: _PositiveFloat = 32
    recorded_queue_mb: _PositiveFloat = 16
    kept_sightings: _PositiveInt = 100_000
    kept_sightings_mb: _PositiveFloat = 256

    max_sites: _PositiveInt = 256
    sites_mb: _PositiveFloat = 1024
    kept_maps: Annotated[int, Field(ge=2, le=100)] = 5
    loaded_maps_mb: _PositiveFloat = 256
    scans_queue_mb: _PositiveFloat = 16
    kept_fixes: _PositiveInt = 100_000
    kept_fixes_mb: _PositiveFloat = 64
    build_stall_s: _PositiveFloat = 1800

    max_frames_per_s: _PositiveFloat = 10_000
    links_backlog_mb: _PositiveFloat = 2
    max_lag_s: _PositiveFloat = 30
    history_mb: _PositiveFloat = 256
    kept_trackers: Annotated[int, Field(ge=2, le=100)] = 5
    kept_tracks: _PositiveInt = 100_000
    kept_tracks_mb: _PositiveFloat = 128

    receiver_timeout_s: _PositiveFloat = 5
    kept_orders: _PositiveInt = 100_000

    console_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    console_server: str = ""
    console_hosts: str = ""
    console_upload_mb: _PositiveFloat = 256

    workers: Annotated[int, Field(ge=1, le=256)] = 1
    reclaim_s: _PositiveFloat = 5
    stall_s: _PositiveFloat = 30
    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(str.lower)] | None = None
    gpu_workers: Annotated[int, Field(ge=1, le=256)] = 16
    gpu_batch_windows: Annotated[int, Field(ge=1, le=1024)] = 64
    gpu_batch_delay_s: Annotated[float, Field(ge=0, le=1)] = 0.005
    torchserve_url: str = ""
    torchserve_token: SecretStr = SecretStr("")
    torchserve_key_file: Path | None = None

    def get_tokens(self, role: str) -> list[str]:
        """Return the comma-separated tokens of `role`. Several allow rotation without an outage."""
        tokens_by_role = {"read": self.read_token, "write": self.write_token, "admin": self.admin_token}
        token_list = tokens_by_role[role].get_secret_value()
        return [token.strip() for token in token_list.split(",") if token.strip()]

    def format_address(self, port: int) -> str:
        """Return HOST:PORT for `port` on the listening host, with an IPv6 address in brackets."""
        host = self.host.strip("[]")
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _requires_token(self) -> bool:
        return not is_loopback(self.host)

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        tokens = [(role, token) for role in ("read", "write", "admin") for token in self.get_tokens(role)]
        if not tokens and self._requires_token():
            raise ValueError(
                f"listening on {self.host} needs a token: set RADIOSCAPE_ADMIN_TOKEN, _WRITE_TOKEN or _READ_TOKEN"
            )
        for role, token in tokens:
            if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
                raise ValueError(
                    f"RADIOSCAPE_{role.upper()}_TOKEN: a token needs at least {MIN_TOKEN_LENGTH} printable ASCII"
                    " characters; try: openssl rand -hex 24"
                )
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both RADIOSCAPE_TLS_CERT and RADIOSCAPE_TLS_KEY")
        redis_files = self.redis_ca, self.redis_cert, self.redis_key
        if any(redis_files) and not self.redis_url.get_secret_value().startswith("rediss://"):
            raise ValueError("TLS to Redis needs a RADIOSCAPE_REDIS_URL that starts with rediss://")
        if self.redis_key and not self.redis_cert:
            raise ValueError("RADIOSCAPE_REDIS_KEY needs RADIOSCAPE_REDIS_CERT")
        return self


class ConsoleSettings(Settings):
    """The settings of a process that runs only the console."""

    def _requires_token(self) -> bool:
        """Return whether a token is required. A remote platform checks its own, but one on loopback may have none."""
        hosts = [re.sub(r":\d+$", "", address.strip()) for address in self.console_server.split(",")]
        return super()._requires_token() and (not self.console_server or any(map(is_loopback, hosts)))


def load_settings(settings_type: type[Settings] = Settings, /, **overrides: Any) -> Settings:
    """Load and validate the settings. An InputError names the variable but not its value, which may be a secret."""
    try:
        return settings_type(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        variable_prefix = f"RADIOSCAPE_{str(first_error['loc'][0]).upper()}: " if first_error["loc"] else ""
        raise InputError(variable_prefix + first_error["msg"].removeprefix("Value error, ")) from None
