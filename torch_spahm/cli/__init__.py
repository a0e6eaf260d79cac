"""The `torch-spahm` command. Each subcommand is one file, and imports its study only when run."""

import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import click
import typer

from torch_spahm.cli._demo import demo
from torch_spahm.cli._fit import fit, predict
from torch_spahm.cli._fuse import fuse
from torch_spahm.cli._mocap import mocap
from torch_spahm.cli._noaa import noaa
from torch_spahm.cli._simulate import simulate
from torch_spahm.cli._terminal import complain, say
from torch_spahm.cli._topics import topics
from torch_spahm.errors import InputError

__all__ = ["main"]

_INTERRUPTED = 130

_app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
_app.command()(fit)
_app.command()(predict)
_app.command()(demo)
_app.command()(noaa)
_app.command()(mocap)
_app.command()(fuse)
_app.command()(simulate)
_app.command()(topics)


@_app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fuse federated models whose parameters do not line up."""
    if show_version:
        say(f"torch-spahm {version('torch-spahm')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit. A user's mistake ends in one line, not a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
        sys.exit(_run(arguments))


def _run(arguments: Sequence[str] | None) -> int:
    command = typer.main.get_command(_app)
    try:
        status = command.main(arguments, prog_name="torch-spahm", standalone_mode=False) or 0
    except click.ClickException as error:
        complain(f"Error: {error.format_message()}")
        return error.exit_code
    except (InputError, OSError, ImportError) as error:
        if isinstance(error, OSError) and error.filename is not None:
            complain(f"Error: {error.filename}: {error.strerror}.")
        else:
            complain(f"Error: {error}")
        return 1
    except (KeyboardInterrupt, click.Abort):
        status = _INTERRUPTED
    if status == _INTERRUPTED:
        complain("Interrupted.")
    return status
