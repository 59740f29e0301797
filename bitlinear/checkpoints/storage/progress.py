"""The progress bar of loading and packing."""

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


def progress_bar(title: str, total: int, unit: str = "B", delay: float = 1, **options: Any) -> Any:
    """It shows once the work has taken `delay` seconds."""
    # Long work must not fill a log file.
    if not (sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        options["mininterval"] = options["maxinterval"] = delay or _SECONDS_BETWEEN_LOG_LINES
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=delay, **options)
