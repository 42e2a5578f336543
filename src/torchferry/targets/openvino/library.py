"""Imports OpenVINO with its telemetry off. A bare `import openvino` sends a usage event, so import it from here."""

import os
import sys

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Older releases do not know that variable. Where this import fails, every release uses a stub that sends nothing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

__all__ = ["openvino"]
