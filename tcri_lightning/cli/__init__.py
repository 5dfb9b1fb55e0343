"""The `tcri` command. Only the chosen command's module is imported, so help is instant."""

import importlib
import io
import itertools
import re
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

from tcri_lightning.errors import UserError, unknown
from tcri_lightning.lazy import import_quickly

COMMANDS = {
    "audit": "Show what differs between the training environments, without training.",
    "fit": "Train a model, or resume an interrupted run.",
    "validate": "Score a trained model on the training environments' validation rows.",
    "test": "Score a trained model on the held-out environments.",
    "check": "Compare a new site's unlabelled rows with the training sites.",
    "predict": "Write a trained model's predictions for new rows or images.",
    "adapt": "Adapt a trained model to a new site's rows, as a new run.",
    "explain": "Write a page that shows what a trained model relies on.",
    "export": "Write a trained model as ONNX and as a torch.export program.",
    "compare": "Search several methods, and pick one without test data.",
    "reproduce": "Reproduce Table 1 of the TCRI paper.",
    "demo": "Train and test ERM, IRM and TCRI on a simulated chain.",
    "presets": "List the ready-made configurations, or copy one.",
}
USAGE = """usage: tcri COMMAND [options]

Train on a few environments, and hold up on new ones.

{commands}

  tcri fit --config chain_tcri --run runs/chain
  tcri fit --model TCRI --data Table --data.path patients.csv --data.target disease \\
           --data.env hospital --run runs/patients

tcri COMMAND --help shows a command's options."""
_TAKES_A_CLASS = re.compile(
    r"--(data|data\.envs.*|model|model\..*backbone(\.class_path)?|.*\.help"
    r"|trainer|trainer\.(callbacks|logger|plugins|profiler|strategy|accelerator).*)"
)


def _may_name_code(arguments: list[str]) -> bool:
    """Whether a command line could name a class of the user's.

    Otherwise the working folder, which may be a stranger's run, stays off the import path:
    libraries import optional modules wherever they find them.
    """
    words = [part for word in arguments for part in word.split("=", 1)]
    return any(
        word in ("-c", "--config")
        or (_TAKES_A_CLASS.fullmatch(word) and re.search(r"\w\.[^\W\d]", value))
        for word, value in itertools.pairwise(words)
    )


def _command(name: str, own_process: bool) -> ModuleType:
    """A command's module. A log is not told of the wait, or every command's would begin so."""
    from tcri_lightning.progress import working  # Help does without tqdm.

    with working("Loading PyTorch") if sys.stderr.isatty() else nullcontext():
        return import_quickly(f"{__name__}.{name}", own_process)


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a mistake in the user's input."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "help"):
        lines = "\n".join(f"  {name:<10} {text}" for name, text in COMMANDS.items())
        print(USAGE.format(commands=lines))
        return 0
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("tcri-lightning"))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    trains = command in ("audit", "fit", "compare")
    if (trains or _may_name_code(arguments)) and str(Path.cwd()) not in sys.path:
        # Last, so that --model my_module.MyMethod is found here and nothing is shadowed.
        sys.path.append(str(Path.cwd()))
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        status: int | None = _command(command, own_process=argv is None).main(arguments)
    except UserError as error:
        # A loader's worker sends its traceback along, with the message last.
        print(f"tcri: error: {str(error).split('UserError: ')[-1].strip()}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"tcri: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        # Lightning's own exit on SIGTERM has no status, which would pass for success.
        return 128 + signal.SIGTERM if stop.code is None else int(stop.code)
    return status or 0
