"""What the libraries may print while a recipe runs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_libraries(*, show_warnings: bool) -> Iterator[None]:
    """Hide Lightning's banners and tips, and all of the monitor's lines except, if wanted, its warnings."""
    packages = ["lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"]
    wanted = {f"{package}.utilities.rank_zero": logging.ERROR for package in packages}
    wanted["stabilizer"] = logging.WARNING if show_warnings else logging.ERROR
    with ExitStack() as undo:
        for name, level in wanted.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")
        yield
