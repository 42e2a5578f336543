"""Within a job, transformers does less as it is imported, and offers the same."""

from processes import run_python

PROGRAM = """
import collections, os, sys
from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics

opened = collections.Counter()
sys.addaudithook(lambda event, args: event == "open" and opened.update([os.path.basename(str(args[0]))]))
with Compat(Diagnostics()).active():
    import transformers.models
    from transformers.loss import loss_for_object_detection
assert opened["modeling_bert.py"] == 1, opened["modeling_bert.py"]
assert transformers.models.BertConfig is transformers.BertConfig

assert "scipy.optimize" not in sys.modules
rows, columns = loss_for_object_detection.linear_sum_assignment([[1, 5], [5, 1]], maximize=True)
assert columns.tolist() == [1, 0]
"""


def test_models_are_listed_once_and_scipy_waits_until_it_is_called():
    process = run_python("-c", PROGRAM)
    assert process.returncode == 0, process.stderr
