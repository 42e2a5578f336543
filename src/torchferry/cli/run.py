"""`torchferry run`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Generated, Runs
from torchferry.generation.folder import is_generation_folder

_OUTPUT_HELP = "A .npz, a .npy or an image; for a folder of inputs, a folder."
_FORMAT_HELP = "The kind of the files in that folder.  [default: png for images, else npz]"
_PROMPT_HELP = "For a folder from --generate: the text to generate from."
_NEW_TOKENS_HELP = "The most tokens to generate.  [default: the model's own limit, else 256]"


def run(
    file: File,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)] = None,
    name: Annotated[str | None, Option("--output-name", metavar="NAME", help="The one output to save.")] = None,
    suffix: Annotated[str | None, Option("--format", metavar="png|npz|...", help=_FORMAT_HELP)] = None,
    prompt: Annotated[str | None, Option("--prompt", metavar="TEXT", help=_PROMPT_HELP)] = None,
    is_chat: Annotated[bool, Option("--chat", help="Put the prompt into the model's chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option("--max-new-tokens", metavar="N", help=_NEW_TOKENS_HELP)] = None,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Run a file of any target on images or arrays. An --input may also be a folder of them.

    A folder from --generate writes text instead: from a --prompt, or from an --input that is a WAV file or a picture.
    """

    def job(diagnostics: Diagnostics) -> Runs:
        from torchferry.jobs.run import SaveOptions, run

        return run(file, read_request(flags), SaveOptions(output, name, suffix), diagnostics)

    def generate(show: Callable[[str], None]) -> Generated:
        from torchferry.jobs.generate import PromptOptions, run

        if output or name or suffix:
            raise UsageError("Generated text goes to stdout, so --output, --output-name and --format do not apply.")
        return run(file, read_request(flags), PromptOptions(prompt, is_chat, max_new_tokens), show)

    if is_generation_folder(file) or prompt is not None or is_chat or max_new_tokens is not None:
        execution.run_streaming(generate, as_json, debug)
    else:
        execution.run(job, as_json, debug)
