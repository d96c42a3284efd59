"""The one exception that users are meant to read."""

import traceback


class DHPError(ValueError):
    """Bad input or configuration. The message names the value, the place and the remedy."""


class TooLongError(DHPError):
    """Samples that must lie in one group do not fit the whole pool together, though each does alone."""


def describe_failure(error: Exception) -> str:
    """What to tell another rank of a failure: our own message, or the traceback of anything else."""
    return str(error) if isinstance(error, DHPError) else "".join(traceback.format_exception(error))
