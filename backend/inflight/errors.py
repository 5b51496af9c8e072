"""Errors whose message is meant for the user."""


class InflightError(Exception):
    """Base of every error that inflight raises on purpose."""


class OptionError(InflightError, ValueError):
    """An option is unknown, or its value cannot be used."""


class CheckpointError(InflightError, ValueError):
    """A checkpoint is missing, damaged or unsupported."""


class RequestError(InflightError, ValueError):
    """One request is invalid. No other request is affected."""


class OverloadError(InflightError):
    """The queue is full. The same request may succeed later."""


class EngineError(InflightError, RuntimeError):
    """The engine could not finish a valid request."""
