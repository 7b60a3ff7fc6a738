"""`ep-moe bench` and its subcommands. Each parses its options, runs a module of `ep_moe.bench` and prints a table."""

import typer

from ep_moe.cli.bench.attention import kda, mla, sparse
from ep_moe.cli.bench.decode import decode
from ep_moe.cli.bench.dispatch import dispatch
from ep_moe.cli.bench.experts import experts, permute, quantized
from ep_moe.cli.bench.generate import generate
from ep_moe.cli.bench.rl import rl
from ep_moe.cli.bench.sampling import sampling
from ep_moe.cli.bench.train import train

bench = typer.Typer(help="Time the kernels on one GPU, and check what they compute.", no_args_is_help=True)
for command in (experts, permute, quantized, train, mla, sparse, kda, sampling, decode, generate, rl, dispatch):
    bench.command()(command)
