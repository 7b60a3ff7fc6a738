"""Runs training jobs on a GPU, and prints their measured peak memory and step time beside what `ep-moe plan` models.

python -m benchmarks.plan_accuracy held-out --json benchmarks/results/h100-plan-held-out.json
python -m benchmarks.plan_accuracy fitted --json benchmarks/results/h100-plan-fitted.json --profile
python -m benchmarks.plan_accuracy bench-train

With --recorded it needs no GPU, and compares the model with stored measurements. The last line does so for those of
`ep-moe bench train`, whose steps mostly have no optimizer.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from benchmarks.training_jobs import FITTED, HELD_OUT, TrainingJob
from benchmarks.training_steps import Rows, config_of, measure_job, options_of
from ep_moe.bench import train
from ep_moe.cli.job import start_job
from ep_moe.cli.train.estimate import modelled_job
from ep_moe.cost_model.training.job import Checkpointing, Cluster, Job, Layout, Workload
from ep_moe.cost_model.training.memory import GIB, peak_memory
from ep_moe.cost_model.training.model import Model, describe
from ep_moe.cost_model.training.rates import H100, Rates
from ep_moe.cost_model.training.step_time import step_time

RESULTS = Path(__file__).parent / "results"
_FILES = {"fitted": "h100-plan-fitted.json", "held-out": "h100-plan-held-out.json", "bench-train": "h100-train.json"}
LISTS = {"fitted": FITTED, "held-out": HELD_OUT}
HEAD = "| Job | Measured GiB | Modelled | Error | Measured ms | Modelled | Error |\n|---|---|---|---|---|---|---|"


def modelled(job: TrainingJob, gpus: int = 1) -> tuple[Model, Job]:
    """From what `ep-moe plan` is told: the job's options, and one length for its documents."""
    length = round((2 * Rows(job, vocabulary=2).all.positions + 1).double().mean().item())
    described = modelled_job(options_of(job), job.packed, length, gpus)
    # Only steps are measured, and not the peak of drawing the weights.
    described = described._replace(workload=described.workload._replace(pretrains=False))
    return describe(config_of(job), described.workload), described


class Comparison(NamedTuple):
    name: str
    model: Model
    job: Job
    measured: dict[str, Any]
    has_optimizer: bool = True

    def gib(self) -> float:
        memory = peak_memory(self.model, self.job)
        return (memory.total - memory.optimizer * (not self.has_optimizer)) / GIB

    def ms(self, rates: Rates = H100) -> float:
        if "who" in self.measured:  # `ep-moe bench train` has no trainer around the model
            rates = rates._replace(trainer=0, each_pass=0, each_step=0)
        time = step_time(self.model, self.job, rates)
        return (time.total - time.update * (not self.has_optimizer)) / 1e3

    def row(self) -> str:
        gib, ms, real_gib, real_ms = self.gib(), self.ms(), self.measured["peak_gib"], self.measured["ms"]
        memory = f"{real_gib:.1f} | {gib:.1f} | {gib / real_gib - 1:+.1%}"
        return f"| `{self.name}` | {memory} | {real_ms:.0f} | {ms:.0f} | {ms / real_ms - 1:+.1%} |"


def recorded(which: str, path: Path | None = None) -> Iterator[Comparison]:
    results = json.loads((path or RESULTS / _FILES[which]).read_text())["results"]
    if which != "bench-train":
        for name, each in results.items():  # whether a family packs depends on the release of transformers
            with mock.patch(f"{describe.__module__}.keeps_documents_apart", return_value=not each.get("unpacks")):
                comparison = Comparison(name, *modelled(LISTS[which][name]), each)
            yield comparison
        return
    for each in (each for each in results if each["who"] == "ep_moe" and not each["compiled"]):
        case = replace(train.CASES[each["case"]], layers=each["layers"])
        sizes = case.seq_len, case.batch_size, case.documents and case.documents[1]
        workload = Workload(*sizes, case.lora_rank, "experts", case.quantize, master_weights=False)
        mode = Checkpointing.full if case.lora_rank else Checkpointing.none
        job = Job(workload, Cluster(1), Layout(checkpointing=mode, micro_batch_size=case.batch_size))
        yield Comparison(each["case"], describe(train._config(case), workload), job, each, bool(case.checked_layers))


def _measurements(jobs: dict[str, TrainingJob], path: Path | None, profile: bool) -> Iterator[Comparison]:
    with start_job(None) as ranks:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        report: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), **versions, "results": {}}
        for name, job in jobs.items():
            train.free_memory()
            report["results"][name] = measure_job(job, ranks, profile)
            if path:
                path.write_text(json.dumps(report, indent=1) + "\n")
            yield Comparison(name, *modelled(job), report["results"][name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("list", choices=_FILES)
    parser.add_argument("--json", type=Path, help="the measurements")
    parser.add_argument("--profile", action="store_true", help="also record a step's phases and kernels")
    parser.add_argument("--recorded", action="store_true", help="read them, by default from benchmarks/results")
    arguments = parser.parse_args()
    if arguments.recorded or arguments.list not in LISTS:
        comparisons = recorded(arguments.list, arguments.json)
    else:
        comparisons = _measurements(LISTS[arguments.list], arguments.json, arguments.profile)
    print(HEAD)
    for each in comparisons:
        print(each.row(), flush=True)


if __name__ == "__main__":
    main()
