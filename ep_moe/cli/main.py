"""The entry point, which registers the commands."""

import sys

import typer

from ep_moe.cli.bench import experts as bench
from ep_moe.cli.bench.decode import decode
from ep_moe.cli.bench.dispatch import dispatch
from ep_moe.cli.bench.kda import kda
from ep_moe.cli.bench.mla import mla
from ep_moe.cli.bench.quantized import quantized
from ep_moe.cli.bench.sampling import sampling
from ep_moe.cli.bench.sparse import sparse
from ep_moe.cli.doctor import doctor
from ep_moe.cli.generate.command import generate
from ep_moe.cli.plan import plan
from ep_moe.cli.train.command import train

app = typer.Typer(
    help="Mixture-of-Experts models with their experts split across ranks. Run alone, or under torchrun.",
    no_args_is_help=True,
    add_completion=False,
    # Boxed tracebacks from several ranks interleave beyond reading.
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(train)
app.command()(plan)
app.command()(doctor)
bench.app.command()(sampling)
bench.app.command()(mla)
bench.app.command()(decode)
bench.app.command()(sparse)
bench.app.command()(kda)
bench.app.command()(quantized)
bench.app.command()(dispatch)
app.add_typer(bench.app, name="bench")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a narrow locale loses no answer
    app(prog_name="ep-moe")
