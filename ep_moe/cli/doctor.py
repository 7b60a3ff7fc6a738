"""`ep-moe doctor`: what is installed, what each rank will run on, and whether the ranks can reach each other."""

from ep_moe.cli.options import DEFAULT_TIMEOUT, DeviceOption, TimeoutOption


def doctor(device: DeviceOption = None, timeout: TimeoutOption = DEFAULT_TIMEOUT) -> None:
    """Report versions, devices and kernels, what is untested, and how tokens travel between the ranks."""
    from rich.console import Console

    from ep_moe.cli._checks import check_all_to_all, check_dispatch, describe_rank, list_untested, versions
    from ep_moe.cli.job import start_job

    with start_job(device, timeout) as job:
        console = Console(quiet=job.rank > 0, markup=False, emoji=False, highlight=False, soft_wrap=True)

        def show(label: str, value: str) -> None:
            console.print(f"{label:<14}", style="bold", end="")
            console.print(value)

        # Line by line, so that the last one shows how far a job got that hangs.
        for package, version in versions().items():
            show(package, version)
        for rank, description in enumerate(job.gather(describe_rank(job.device))):
            show(f"rank {rank}", description)
        for note in list_untested(job):
            show("not tested", note)
        show("all-to-all", check_all_to_all(job))
        show("dispatch", check_dispatch(job))
