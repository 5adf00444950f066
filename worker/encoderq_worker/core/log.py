"""One log for our events and our libraries': readable on a terminal, JSON lines anywhere else."""

import logging
import re
import sys
from typing import Literal

import structlog
from huggingface_hub.utils.tqdm import disable_progress_bars
from structlog.typing import Processor

LogFormat = Literal["auto", "json", "console"]

# Libraries quote URLs in their errors, so this is applied to whole lines.
_PASSWORD = re.compile(r'(://[^\s:/@"]*:)[^\s"]*(?=@)|([?&]\w*password=)[^\s&"\\]*')


class _Formatter(structlog.stdlib.ProcessorFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return _PASSWORD.sub(r"\1\2***", super().format(record))


def configure_logging(level: str = "info", style: LogFormat = "auto") -> None:
    is_terminal = sys.stderr.isatty()
    renderer: Processor = structlog.processors.JSONRenderer()
    if style == "console" or (style == "auto" and is_terminal):
        # Plain tracebacks: the rich ones show local variables, and so users' texts.
        renderer = structlog.dev.ConsoleRenderer(
            colors=is_terminal, exception_formatter=structlog.dev.plain_traceback
        )
    shared: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, _Formatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("encoderq"),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *shared],
            processors=[_Formatter.remove_processors_meta, renderer],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("encoderq").setLevel(logging.DEBUG)
    logging.getLogger("huggingface_hub").handlers.clear()
    if not is_terminal:
        disable_progress_bars()
    logging.captureWarnings(True)
