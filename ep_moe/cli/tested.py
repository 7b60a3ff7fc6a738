"""The cards and the releases on which the tests have passed. Add to them after a run on new ones."""

import re

CARDS = ("H100", "H200")

# Those of the CPU come from constraints.txt, and from runs of `make test-newest`.
RELEASES = {
    "a GPU": {"torch": ("2.11",), "triton": ("3.6", "3.9"), "transformers": ("5.17",)},
    "the CPU": {"torch": ("2.13", "2.14", "2.16"), "triton": ("3.8", "3.9"), "transformers": ("5.27",)},
}


def untested(versions: dict[str, str], card: str | None) -> list[str]:
    """A line for each thing that the tests have not run on. Without a `card`, the work is on the CPU."""
    place = "the CPU" if card is None else "a GPU"
    notes = []
    if card is not None and not set(re.split(r"\W", card)) & set(CARDS):
        notes.append(f"{card}. Tested: {', '.join(CARDS)}.")
    for package, tested in RELEASES[place].items():
        release = re.match(r"\d+\.\d+", versions[package])  # None if it is not installed
        if release and release[0] not in tested:
            notes.append(f"{package} {release[0]} on {place}. Tested: {', '.join(tested)}.")
    return notes
