"""The `curverl` command."""

import os
import signal
import sys
from importlib.metadata import version
from pkgutil import resolve_name

from curverl.cli import printing
from curverl.cli.flags import Parser
from curverl.errors import Stopped, UserError, suggest

# name: (its function in curverl.cli, what it does)
_COMMANDS = {
    "demo": ("training:demo", "Train a small model on sums, in a few minutes on a CPU."),
    "train": ("training:train", "Train a model on problems with verifiable answers."),
    "plan": ("plan:plan", "Show the memory that training would take, here or on another card."),
    "eval": ("scores:evaluate", "Sample a model on benchmarks, and score it."),
    "score": ("scores:score", "Score files of samples from any source."),
    "diff": ("diff:diff", "Test the difference of two evaluations, and list the problems won and lost."),
    "compare": ("training:compare", "Train several rules on paired seeds, and test their differences."),
    "report": ("scores:report", "Write one HTML page about runs and evaluations."),
    "export": ("export:export", "Write a run's model for serving, with a model card."),
    "data": ("data:data", "Show what a data set would be trained as."),
    "weights": ("inspection:weights", "Show what each rule would do with some pass rates."),
    "doctor": ("inspection:doctor", "Check this installation and its verl and TRL plug-ins."),
}


def _run(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        printing.say(f"curverl {version('curverl')}")
    elif name in ("-h", "--help"):
        printing.say("usage: curverl COMMAND [--help] ...\n")
        printing.table([[f"  {command}", purpose] for command, (_, purpose) in _COMMANDS.items()], 2)
    elif name not in _COMMANDS:
        raise UserError(f"unknown command {name!r}; {suggest(name, _COMMANDS)}")
    else:
        function, purpose = _COMMANDS[name]
        parser = Parser(prog=f"curverl {name}", description=purpose)
        return resolve_name(f"curverl.cli.{function}")(parser, arguments[1:]) or 0
    return 0


def _terminate(number: int, _: object) -> None:
    raise Stopped("stopped by SIGTERM", 128 + number)


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    printing.show_messages()
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        code = _run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
        return code
    except UserError as error:
        if printing.is_first_process():
            printing.tell(f"error: {error}")
        return 2
    except KeyboardInterrupt as stop:
        printing.tell(f"curverl: {str(stop) or 'interrupted'}")
        return getattr(stop, "exit_code", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, previous)
