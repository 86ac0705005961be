"""Radio addresses, such as soapy:driver=hackrf,serial=1234, which are accepted in place of a file path."""

from collections.abc import Mapping

from radioscape.errors import InputError

PREFIX = "soapy:"


def is_radio_address(source: str) -> bool:
    """Test whether `source` starts with `PREFIX`, ignoring case."""
    return source.lower().startswith(PREFIX)


def parse_address(address: str) -> dict[str, str]:
    """Return the SoapySDR device arguments in `address`, whose prefix is optional. No arguments match any radio."""
    try:
        return parse_key_values(address[len(PREFIX) :] if is_radio_address(address) else address)
    except InputError:
        raise InputError(f"{address}: expected KEY=VALUE pairs, such as {PREFIX}driver=hackrf") from None


def parse_key_values(text: str) -> dict[str, str]:
    """Parse comma-separated KEY=VALUE pairs, SoapySDR's format for device and stream arguments."""
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not text.isprintable() or not all(key.strip() and equals for key, equals, _ in pairs):
        raise InputError(f"expected comma-separated KEY=VALUE pairs, got {text!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}


def format_address(arguments: Mapping[str, str]) -> str:
    """Return the address for these SoapySDR device `arguments`."""
    return PREFIX + ",".join(f"{key}={value}" for key, value in arguments.items())
