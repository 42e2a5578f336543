"""TEMPORARY"""

from torchferry.options.groups import Arguments, FilePath, InputOptions, ModelOptions

__all__ = ["Arguments", "FilePath", "InputOptions", "ModelOptions"]
