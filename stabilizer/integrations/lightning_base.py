"""A callback base that ``lightning`` and ``pytorch_lightning`` both accept: each insists on its own."""

from lightning_utilities.core import rank_zero

# Importing either package sends both packages' messages to its own logger, past the user's settings.
_log = rank_zero.log

import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _log.name != rank_zero.__name__:
    rank_zero.log = _log


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    pass
