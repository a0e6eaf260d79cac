"""The errors and warnings that callers may want to catch."""

__all__ = ["ConvergenceWarning", "FormatError", "InputError", "PolicyError", "UnmatchedWarning"]


class InputError(ValueError):
    """A value that cannot be used. The message names the client, if any, and the cause."""


class FormatError(InputError):
    """A file that is damaged, of another kind, or written by a newer release."""


class PolicyError(InputError):
    """A request that a site's `Policy` refuses. The server is told only the `rule`."""

    def __init__(self, message: str, rule: str = "masks") -> None:
        super().__init__(message)
        self.rule = rule


class ConvergenceWarning(UserWarning):
    """An iteration stopped at its limit. The message names the argument that raises it."""


class UnmatchedWarning(UserWarning):
    """A client shares no atom with the rest, though they share with one another. It is named."""
