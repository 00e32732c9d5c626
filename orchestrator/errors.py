"""The two ways in which a command ends badly. Both carry a message that is meant for the user."""


class InputError(Exception):
    """The config, the data or the model was refused. Exit status 2."""


class WouldChange(InputError):
    """The folder holds a run that the config does not go on with."""


class RunFailed(Exception):
    """The work began and did not finish. Exit status 1."""

    def __init__(self, message: str, details: str | None = None) -> None:
        super().__init__(message)
        self.details = details
        """A worker's traceback, if there is one."""


class MachineFault(RunFailed):
    """The machine's fault and not the job's, so another try may succeed."""


class WorkersLost(MachineFault):
    """One that new workers mend."""


class ChosenAgain(RunFailed):
    """Memory ran out, and the next try will take less."""


def first_line(error: BaseException) -> str:
    """Libraries explain at length; the first line says what happened."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
