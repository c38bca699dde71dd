"""The ways in which work ends early without a bug."""


class InputError(Exception):
    """Bad input or usage. The message names the file or key at fault, and the fix."""


class Failure(Exception):
    """Work went wrong in a way that its message explains, so no traceback is shown."""


class Stopped(Exception):
    """Work was asked to stop and has saved its place; the same command continues it."""

    def __init__(self, message: str, progress: int) -> None:
        super().__init__(message)
        #: Finished units (steps, shards, items), so that a scheduler can tell whether restarts get anywhere.
        self.progress = progress

    def __reduce__(self) -> tuple[type["Stopped"], tuple[str, int]]:
        """Ranks pass it to each other as a pickle."""
        return type(self), (str(self), self.progress)
