"""The package's logger, and the callback interface through which long jobs report progress."""

import logging

logger = logging.getLogger("dermprep")


class Progress:
    """Receives the progress events of one job at a time.

    This base class ignores all events. Override its methods, and pass an instance as ``progress=``.

    Examples
    --------
    >>> from dermprep.pipeline import correct
    >>> class PrintedProgress(Progress):
    ...     def start(self, title, total, unit="images"):
    ...         print(title, total, unit)
    >>> result = correct("demo/data/images/lesion_0000.jpg", "corrected", progress=PrintedProgress())
    Correcting 1 images
    """

    def start(self, title: str, total: int, unit: str = "images") -> None:
        """Handle the start of a job.

        Parameters
        ----------
        title : str
            The job's name, such as ``"Building"``.
        total : int
            The number of units in the job.
        unit : str
            The plural name of a unit, such as ``"images"`` or ``"bytes"``.
        """

    def advance(self, count: int = 1) -> None:
        """Handle the completion of part of the job.

        Parameters
        ----------
        count : int
            The number of units completed since the previous call.
        """

    def finish(self) -> None:
        """Handle the end of the job."""


SILENT = Progress()
