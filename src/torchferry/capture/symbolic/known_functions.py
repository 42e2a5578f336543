"""What some functions of Python and torch do with their arguments. `value_flow` asks this of each call on its way.

A function is known by what it is, and never by what the model calls it: a model's own `log` is not a logger.
"""

from __future__ import annotations

import builtins
import io
import json
import logging
import math
import pprint
import re
import string
import sys
import types
import warnings
from typing import Any

import numpy as np
import torch

from torchferry.compat import torch_private

_PRINTERS = (print, pprint.pprint, pprint.pp)
_LOGGING_FUNCTIONS = (
    logging.debug, logging.info, logging.warning, logging.error, logging.critical, logging.exception, logging.log,
    warnings.warn,
)  # fmt: skip
#: The methods of `logging.Logger` that only write a record. transformers adds the last three to that class.
_LOGGER_METHODS = (
    "debug", "info", "warning", "warn", "error", "critical", "fatal", "exception", "log",
    "warning_once", "info_once", "warning_advice",
)  # fmt: skip
#: The loggers of packages that we do not import, by their module and qualified name.
_OTHER_LOGGERS = {("tqdm.std", "tqdm.write"), *(("loguru._logger", f"Logger.{name}") for name in _LOGGER_METHODS)}
#: These change nothing, and pass their arguments on only in their result.
_PURE_FUNCTIONS = (
    str, repr, ascii, format, int, float, bool, len, abs, round, sum, min, max, tuple, list, dict, range, hex, bin,
    json.dumps, pprint.pformat, math.prod, math.sqrt, math.floor, math.ceil, math.log, math.log2, np.array, np.prod,
    torch.Size,
)  # fmt: skip


def _is_among(function: Any, functions: tuple[Any, ...]) -> bool:
    return any(function is known for known in functions)


def is_printer(function: Any) -> bool:
    """Whether it writes its arguments to a stream. Distributed programs often put their own `print` in `builtins`."""
    return _is_among(function, (*_PRINTERS, builtins.print))


def is_output_stream(stream: Any) -> bool:
    """Whether it is the console or a file, and not a buffer that the model can read back."""
    return _is_among(stream, (None, sys.stdout, sys.stderr)) or isinstance(stream, io.TextIOWrapper)


def is_message_sink(function: Any) -> bool:
    """Whether it is a logger, `warnings.warn`, or the `write` of the console or a file."""
    if _is_among(function, _LOGGING_FUNCTIONS):
        return True
    if isinstance(function, types.BuiltinMethodType):
        return function.__name__ == "write" and is_output_stream(function.__self__)
    if not isinstance(function, types.MethodType):
        return False
    if (function.__module__, getattr(function, "__qualname__", None)) in _OTHER_LOGGERS:
        return True
    classes = (logging.Logger, logging.LoggerAdapter)
    return any(function.__func__ is getattr(cls, name, None) for cls in classes for name in _LOGGER_METHODS)


def is_writing_a_message(frame: types.FrameType) -> bool:
    """Whether the frame is filling in a logger's record, or making the message of an assertion that failed."""
    if frame.f_globals.get("__name__") == "_pytest._io.saferepr":  # pytest shows the operands of a failed `assert`.
        return True
    return frame.f_code is logging.LogRecord.getMessage.__code__ or frame.f_code is torch_private.CHECK_CODE


def message_position(function: Any) -> int | None:
    """For one of torch's assertions, the position of the argument that becomes the error's message."""
    return next((position for known, position in torch_private.ASSERTIONS if known is function), None)


def is_pure(function: Any) -> bool:
    """Whether it changes nothing, so that its arguments can only show in its result."""
    if isinstance(function, types.BuiltinMethodType) and isinstance(function.__self__, str):
        return True
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    return _is_among(function, _PURE_FUNCTIONS)


def copies_text(function: Any) -> bool:
    """Whether the text of each argument appears in its result as it is, without padding or cutting."""
    if function is str or function is repr:
        return True
    if not isinstance(function, types.BuiltinMethodType) or not isinstance(function.__self__, str):
        return False
    if function.__name__ != "format":
        return function.__name__ == "join"
    fields = string.Formatter().parse(function.__self__)
    return all(not spec and re.fullmatch(r"\w*", name or "") for _, name, spec, _ in fields)


def is_plain_percent_template(template: Any) -> bool:
    """Whether it is a template for `%` in which no field has a width or a precision."""
    return isinstance(template, str) and re.fullmatch(r"(?:[^%]|%[srdi%])*", template) is not None
