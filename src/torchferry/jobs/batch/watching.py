"""Sees what a process reads, so that a later batch knows whether its job would come out the same.

Options name only some of a job's inputs. A model opens its config, a checkpoint has shards, and a hub has a cache. So
this module watches the process itself, from the moment that `Watcher.start` is called until it ends:

- Python's audit events tell of each file that is opened, and each folder that is listed.
- A finder on `sys.meta_path` is asked for each import, and finds nothing. It notes where the others will look.
- `os.stat` and its like, and `os.environ`, have no events, and safetensors reads in compiled code. Those are wrapped.

A file is stamped when it is first seen, and digested later. If its stamp has moved by then, nobody knows which content
the job got, and the job never counts as unchanged.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import safetensors

from torchferry.core import origin, staging
from torchferry.jobs.batch.exchange import SUPERVISORS_VARIABLES
from torchferry.jobs.batch.file_states import ABSENT, FileStates, Kind, Observation, settled_stamp, stamp_of

#: The answer for a file that changed while the job ran. No file has it.
CHANGED = "changed meanwhile"
#: These hold no ordinary files, but for the folder in memory, where people do put checkpoints.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_MEMORY_FOLDER = "/dev/shm/"
#: The events by which a process changes a path, each with the position of that path among its arguments.
_WRITES = {"os.mkdir": 0, "os.remove": 0, "os.rename": 1, "os.symlink": 1, "os.link": 1}
#: The functions of the standard library through which code asks for one variable. `repl` is inside `expandvars`.
_ENVIRON_FUNCTIONS = ("getenv", "get", "__contains__", "setdefault", "expandvars", "repl", "expanduser", "home")
#: What the search for a bare checkpoint's class may read: code, configs, and the commands in scripts and READMEs.
_CONFIG_PATTERNS = ("*.yaml", "*.yml", "*.json", "*.toml", "*.ini", "*.cfg")
_SCRIPT_PATTERNS = ("*.sh", "*.bash", "*.bat", "*.ps1", "*.slurm", "*.sbatch", "*.pbs", "makefile")
_REPO_PATTERNS = ("*.py", "*.md", "*.rst", "readme*", *_CONFIG_PATTERNS, *_SCRIPT_PATTERNS)


class Watcher:
    """The observations of one process. A fork goes on with its own copy."""

    def __init__(self, states: FileStates) -> None:
        self._states = states
        #: For each file, whether it was opened or only asked about, and its stamp at first sight.
        self._files: dict[str, tuple[Kind, str]] = {}
        self._others: dict[tuple[Kind, str, str], Observation] = {}
        #: What the process has made itself, such as a download. That does not count as a change while the job ran.
        self._written: set[str] = set()
        #: The folder and the pattern of the `Path.glob` that is about to list it.
        self._glob: tuple[str, str] | None = None
        self._temporary_folder = tempfile.gettempdir() + os.sep
        self._thread = threading.local()

    def start(self) -> None:
        """It cannot be stopped, as Python removes no audit hook."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "pathlib.Path.glob": self._on_glob,
            "import": lambda name, file, *_: self._see_file("presence", file),
            "ctypes.dlopen": functools.partial(self._see_file, "presence"),
            "torchferry.search": self._on_search,
        }
        for event, position in _WRITES.items():
            handlers[event] = lambda *arguments, position=position: self._see_write(arguments[position])

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._notify(handlers[event], *arguments)

        sys.addaudithook(hook)
        sys.meta_path.insert(0, self)
        self._wrap(os, "stat", self._on_stat)
        self._wrap(os, "access", self._on_stat)
        self._wrap(os.path, "lexists", self._on_stat)  # `glob` asks so for a name with no wildcard.
        self._wrap(os, "readlink", functools.partial(self._see_other, "link"))
        self._wrap_environ()
        self._wrap_safetensors()
        self._compile_sources_anew()

    def add(self, path: Path) -> None:
        """Counts a file as read, or all the files in a folder."""
        if path.is_dir():
            self._notify(self._see_other, "tree", path, "*")
        else:
            self._notify(self._see_file, "content", path)

    def observations(self) -> list[Observation]:
        """All that has been seen so far, with the files' digests."""
        found = list(self._others.values())
        with self.paused():
            for path, (kind, stamp) in list(self._files.items()):
                observation = self._states.observe(kind, path)
                if path not in self._written and stamp_of(path) != stamp:
                    observation = Observation(kind, path, "", CHANGED)
                found.append(observation)
        return found

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What this thread does within the block is not seen."""
        self._thread.is_paused = True
        try:
            yield
        finally:
            self._thread.is_paused = False

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """A file that is added to an earlier folder would take the module's place, or end an ImportError."""
        self._notify(self._on_lookup, name, path)

    def _notify(self, handler: Callable[..., None], *arguments: Any) -> None:
        """An argument may be no valid path. The call that is watched then says so itself."""
        if not getattr(self._thread, "is_paused", False):
            with self.paused(), contextlib.suppress(OSError, ValueError):
                handler(*arguments)

    # What happens

    def _on_open(self, file: Any, mode: str | None, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_CREAT):
            self._see_write(file)
            return
        path = self._watched_path(file)
        # Of an installed package's code, only what is imported counts. transformers reads all of its own.
        if path is not None and not (origin.is_installed(path) and _is_code_or_metadata(path)):
            self._see_file("content", path)

    def _on_stat(self, file: Any) -> None:
        path = self._watched_path(file)
        if path is not None and not origin.is_installed(path) and not self._states.is_own(os.path.realpath(path)):
            self._see_file("presence", path)

    def _on_glob(self, folder: Path, pattern: Any) -> None:
        """With no wildcard, it may list nothing, and the folder's next listing would be taken for its own."""
        if len(Path(pattern).parts) == 1 and "*" in str(pattern) and "**" not in str(pattern):
            self._glob = (str(folder.absolute()), str(pattern))

    def _on_listing(self, folder: Any) -> None:
        path = self._watched_path(folder or os.curdir)
        pattern = "*"
        if self._glob is not None and self._glob[0] == path:
            pattern = self._glob[1]
        self._glob = None
        if path is None or origin.is_installed(path) or _is_listed_for_an_import():
            return
        if not self._states.is_output(os.path.realpath(path)):
            self._see_other("listing", path, pattern)

    def _on_lookup(self, name: str, package_folders: Sequence[str] | None) -> None:
        if package_folders is None:
            folders = [folder for folder in sys.path if not _is_standard_library(str(folder))]
        else:
            folders = [folder for folder in package_folders if not origin.is_installed(str(folder))]
        for folder in folders:
            self._see_other("module", Path(folder, name.rpartition(".")[2]))

    def _on_variable(self, name: Any) -> None:
        """Libraries read many that change with every shell, so only the user's own code counts."""
        if not isinstance(name, str) or name in SUPERVISORS_VARIABLES:
            return
        file = _calling_file(through=_ENVIRON_FUNCTIONS)
        if origin.is_user_code(file) and not origin.is_installed(file):
            self._others["variable", name, ""] = self._states.observe("variable", name)

    def _on_search(self, checkpoint: Path, repo: Path | None) -> None:
        """The search reads in a process of its own."""
        for pattern in _CONFIG_PATTERNS:
            self._see_other("listing", checkpoint.parent, pattern)
            for config in checkpoint.parent.glob(pattern):
                self._on_stat(config)
        if repo is not None:
            self._see_other("tree", repo, "/".join(_REPO_PATTERNS))

    # What is kept of it

    def _see_file(self, kind: Kind, file: Any) -> None:
        path = self._watched_path(file)
        if path is None:
            return
        if path not in self._files:
            self._files[path] = (kind, settled_stamp(path))
        elif kind == "content":
            self._files[path] = (kind, self._files[path][1])

    def _see_other(self, kind: Kind, file: Any, pattern: str = "") -> None:
        path = self._watched_path(file)
        if path is not None and (kind, path, pattern) not in self._others:
            self._others[kind, path, pattern] = self._states.observe(kind, path, pattern)

    def _see_write(self, file: Any) -> None:
        """Writing to a file that has been read is a change like any other."""
        path = self._watched_path(file)
        if path is None:
            return
        kind, stamp = self._files.get(path, ("presence", ABSENT))
        if kind != "content" or stamp == ABSENT:
            self._written.add(path)

    def _watched_path(self, file: Any) -> str | None:
        """Returns None for a descriptor, for scratch files, and for the code whose version stands for it."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = str(Path(os.fsdecode(file)).absolute())
        as_folder = path + os.sep
        if as_folder.startswith(self._temporary_folder) or staging.SCRATCH_PREFIX in path:
            return None
        if as_folder.startswith(_SYSTEM_FOLDERS) and not as_folder.startswith(_MEMORY_FOLDER):
            return None
        return path if origin.is_user_code(path) else None

    # Wrappers

    def _wrap(self, module: ModuleType, name: str, handler: Callable[[Any], None]) -> None:
        """Tells the handler of each path that a function gets."""
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(path: Any, *args: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._notify(handler, path)
            return original(path, *args, **options)

        setattr(module, name, watched)
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in functions:
                functions.add(watched)

    def _wrap_environ(self) -> None:
        environ_class: Any = type(os.environ)
        original = environ_class.__getitem__

        def get_item(environ: Any, name: Any) -> Any:
            self._notify(self._on_variable, name)
            return original(environ, name)

        environ_class.__getitem__ = get_item

    def _wrap_safetensors(self) -> None:
        original = safetensors.safe_open

        class WatchedOpen:
            """It is a class as the original is, for the annotations that name it."""

            def __new__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
                self._notify(self._see_file, "content", filename)
                return original(filename, *args, **kwargs)

        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("safe_open") is original:
                vars(module)["safe_open"] = WatchedOpen

    def _compile_sources_anew(self) -> None:
        """Python trusts bytecode whose source has the same size and second, and would run the old code."""
        loader_class: Any = machinery.SourceFileLoader
        original = loader_class.get_code

        def get_code(loader: Any, name: str) -> CodeType:
            path = loader.get_filename(name)
            self._notify(self._see_file, "content", path)
            if origin.is_installed(path) or origin.is_own_code(path):
                return original(loader, name)
            return loader.source_to_code(loader.get_data(path), path)

        loader_class.get_code = get_code


def _is_code_or_metadata(path: str) -> bool:
    return path.endswith(".py") or any(part in path for part in ("__pycache__", ".dist-info", ".egg-info"))


def _is_standard_library(folder: str) -> bool:
    return folder.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in folder


def _is_listed_for_an_import() -> bool:
    """importlib lists every folder on the path. It cares only for the names that `_on_lookup` has noted."""
    return "importlib" in _calling_file()


def _calling_file(through: Sequence[str] = ()) -> str:
    """The file of the code that is being watched, past any of the standard library's functions with these names."""
    frame = sys._getframe()
    while frame.f_back is not None:
        code = frame.f_code
        is_passed = code.co_name in through and not origin.is_user_code(code.co_filename)
        if code.co_filename != __file__ and not is_passed:
            break
        frame = frame.f_back
    return frame.f_code.co_filename
