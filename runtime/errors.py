"""The messages of these errors are shown to the user as they stand."""


class UserError(Exception):
    """The user can put this right. The message names the cause and the fix."""


class BudgetError(UserError):
    """A config does not fit its memory budget or the device."""


class RankError(UserError):
    """A rank of a tensor-parallel engine is gone, and the engine with it."""


class RequestError(UserError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OverloadError(UserError):
    """A limit on rate or backlog was reached. The same request may succeed later."""
