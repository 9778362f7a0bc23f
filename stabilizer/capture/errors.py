"""Why some attention was not measured."""

SPLIT_SEQUENCES = (
    "its sequences are split over ranks (context parallelism), so no rank sees all of the attention. To "
    "watch it, call stabilizer.measure on a forward pass without that split"
)


class Unmeasurable(Exception):
    """Attention that is seen but cannot be read.

    The message finishes the sentence "stabilizer cannot measure this layer: ...", and says what to do.
    """


class ChangesLargeData(Unmeasurable):
    """Code that cannot be run a second time, since what it changes could not be put back."""

    def __init__(self) -> None:
        super().__init__("it may change data that is too large to put back. Make that change outside it")


def failure_reason(error: Exception) -> str:
    """Return the clause that tells the user why a layer was left out."""
    if isinstance(error, Unmeasurable):
        return str(error)
    return f"it failed with {type(error).__name__}: {error}"
