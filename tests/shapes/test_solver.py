"""The solver's verdicts agree with trying every size."""

import itertools
import random

import pytest

from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Evaluator, Expr
from torchferry.shapes.solver import Solver, Verdict
