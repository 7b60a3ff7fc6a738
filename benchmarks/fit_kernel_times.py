"""Fits the curves in ep_moe/cost_model/kernel_times.py to the times in benchmarks/results, and prints them.

python -m benchmarks.fit_kernel_times
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ep_moe.bench.cases import SHAPES, WORKLOADS
from ep_moe.cost_model.kernel_times import CURVES, Curve, experts_in_use

RESULTS = Path(__file__).parent / "results"
# At the other counts, quantised kernels leave the GPU or their tiles partly idle, which the curve has no term for.
_QUANTIZED_TOKENS = (32, 8192)


class Time(NamedTuple):
    shape: str
    tokens: int
    us: float


def measured(weights: str, quantized_tokens: tuple[int, ...] = _QUANTIZED_TOKENS) -> list[Time]:
    if weights == "bf16":
        results = json.loads((RESULTS / "h100-experts.json").read_text())["results"]
        forward = [result for result in results if not WORKLOADS[result["workload"]].training]
        return [Time(result["shape"], WORKLOADS[result["workload"]].tokens, result["us"]) for result in forward]
    results = json.loads((RESULTS / "h100-quantized.json").read_text())["results"]
    times = [Time(each["shape"], each["tokens"], each["us"]) for each in results if each["format"].lower() == weights]
    return [time for time in times if time.tokens in quantized_tokens]


def ratios(curve: Curve, times: list[Time]) -> np.ndarray:
    """The curve's times over the measured ones."""

    def ratio(time: Time) -> float:
        hidden, width, experts, top_k = SHAPES[time.shape]
        in_use = experts_in_use(experts, top_k / experts, time.tokens)
        return curve.experts_us(hidden, width, in_use, time.tokens * top_k, time.tokens == 1) / time.us

    return np.array([ratio(time) for time in times])


def fit(curve: Curve, times: list[Time]) -> Curve:
    """Least squares of the ratios' logarithms, by Gauss-Newton steps from `curve`."""

    def errors(rates: np.ndarray) -> np.ndarray:
        return np.log(ratios(Curve(curve.bits, *rates), times))

    rates = np.array(curve[1:], dtype=float)
    for _ in range(20):
        slopes = np.stack([(errors(rates + step) - errors(rates)) / 1e-3 for step in 1e-3 * np.eye(3)], 1)
        rates -= np.linalg.lstsq(slopes, errors(rates), rcond=None)[0]
    return Curve(curve.bits, *rates.tolist())


if __name__ == "__main__":
    for weights, curve in CURVES.items():
        times = measured(weights)
        _, read, tflops, pair_ns = fit(curve, times)
        unseen = [
            ratios(fit(curve, [time for time in times if time.shape != shape]), [t for t in times if t.shape == shape])
            for shape in SHAPES
        ]
        print(f"{weights}: {len(times)} times give {read:.0f} GB/s, {tflops:.0f} TFLOP/s and {pair_ns:.1f} ns a pair")
        print(f"  the package's curve is off by at most {abs(ratios(curve, times) - 1).max():.1%}")
        print(f"  a shape that is left out of the fit, by at most {abs(np.concatenate(unseen) - 1).max():.1%}")
        for tokens in () if weights == "bf16" else (1, 256):
            errors = ratios(curve, measured(weights, (tokens,))) - 1
            print(f"  at {tokens} tokens, which are not fitted, by {errors.min():+.0%} to {errors.max():+.0%}")
