"""The library's exception and warning types."""


class InputError(ValueError):
    """The input is invalid. The message is one line that names the cause and, if there is one, the file."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message says how to install it."""


class UnavailableError(ConnectionError):
    """A required server does not respond. A later retry may succeed."""


class InputWarning(UserWarning):
    """The input was read, but some of it was skipped, corrected or interpreted by assumption."""


def make_type_error(parameter_name: str, expected: str, value: object) -> TypeError:
    """Return the error for an argument of an unsupported type. `expected` lists the supported types."""
    return TypeError(f"{parameter_name} must be {expected}, got {type(value).__name__}")
