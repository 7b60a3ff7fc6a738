"""`ep-moe bench quantized`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ep_moe.cli.bench.common import JsonOption, ShapesOption, parse_shape, start_table


def quantized(
    shapes: ShapesOption = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="Default: 8192, 256, 32 and 1.")] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="FP8, Q8_0, Q4_K or Q6_K. Default: all four.")
    ] = None,
    json_path: JsonOption = None,
) -> None:
    """Time experts with quantised weights beside fused_experts in bf16."""
    from ep_moe.bench.cases import SHAPES
    from ep_moe.bench.quantized import FORMATS, run_shape
    from ep_moe.kernels.quant.repack import BLOCKS

    cases = {name: parse_shape(name) for name in shapes or SHAPES}
    for format in formats or FORMATS:
        if format not in FORMATS:
            raise typer.BadParameter(f"'{format}', expected one of {', '.join(FORMATS)}", param_hint="--format")
        block = BLOCKS[format].weights if format in BLOCKS else 1
        for name, shape in cases.items():
            if shape.hidden % block or shape.width % block:
                problem = f"'{name}', expected HIDDEN and WIDTH to be multiples of {block} for {format}"
                raise typer.BadParameter(problem, param_hint="--shape")
    columns = ["tokens", "format", "activations", "µs", "bf16 µs", "speed-up", "error"]
    device, record = start_table(json_path, "shape", columns)
    for name, shape in cases.items():
        for count, result in run_shape(shape, tokens or [8192, 256, 32, 1], formats or FORMATS, device):
            case = [str(count), result.format, "FP8" if result.fp8_activations else "bf16"]
            times = [f"{result.us:.0f}", f"{result.bf16_us:.0f}", f"{result.bf16_us / result.us:.2f}"]
            record(name, [*case, *times, f"{result.error:.1e}"], {"shape": name, "tokens": count, **asdict(result)})
