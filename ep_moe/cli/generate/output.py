"""Where the answers of `generate` go, in the order of their prompts.

Beside an unfinished output file lies its progress file, also JSONL. The first line says which job began the output,
and each of the others holds an answer that had to wait for an earlier one. Both files only grow, so a kill can do no
more than tear their last lines.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ep_moe._utils.files import check_format, flush, locked
from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.generate.lines import Answer, answer_in, error_of, json_line, text_entry
from ep_moe.cli.generate.prompts import Prompt
from ep_moe.cli.terminal import notify, shown

_FORMAT, _VERSION = "ep_moe progress file", 2
_OPENING = json.dumps({"format": _FORMAT}).encode()[:-1]


class Origin(NamedTuple):
    """What a resumed job takes over from the one that began the output."""

    started: datetime  # some chat templates hold the date
    commits: dict[str, str | None]  # by name on the Hub


@contextmanager
def open_output(path: Path | None, prompts: list[Prompt], as_json: bool) -> Iterator["Output"]:
    """Without a `path`, stdout."""
    with ExitStack() as files:
        with failing_as(f"cannot write '{path}'"):
            if path is None:
                output = Output(sys.stdout, prompts, as_json)
            elif path.exists() and not path.is_file():  # a pipe or a device
                output = Output(files.enter_context(path.open("w", encoding="utf-8")), prompts, True)
            else:
                output = OutputFile(path, prompts, files)
        yield output


class Output:
    """A stream, which no later job can resume."""

    def __init__(self, stream: TextIO, prompts: list[Prompt], as_json: bool) -> None:
        self.prompts, self._stream, self._as_json = prompts, stream, as_json
        self.is_terminal, self.origin = stream.isatty(), Origin(datetime.now().astimezone(), {})
        self.written = 0
        self.errors: list[str] = []  # of the lines that are written
        self.pending: dict[int, Answer] = {}  # by the prompt's index: they wait for an earlier one

    @property
    def finished(self) -> int:
        return self.written + len(self.pending)

    def begin(self, job: Mapping[str, Any], commits: dict[str, str | None]) -> list[int]:
        """The indices of the prompts that are left. `job` holds all that the answers depend on, by name."""
        return [index for index in range(self.written, len(self.prompts)) if index not in self.pending]

    def add(self, answers: dict[int, Answer]) -> None:
        self.pending |= answers
        while self.written in self.pending:
            self._write(self.written)
            self.written += 1

    def end(self) -> None:
        """After a stop, the answers that still wait come out too, with gaps between them."""
        for index in () if self._stream.closed else sorted(self.pending):
            self._write(index)

    def _write(self, index: int) -> None:
        prompt, answer = self.prompts[index], self.pending[index]
        entry = (json_line if self._as_json else text_entry)(prompt, answer)
        try:
            self._stream.write(shown(entry, self._stream))
            self._stream.flush()
        except OSError as error:
            with suppress(OSError):  # it tries the same bytes again
                self._stream.close()
            raise CommandError(f"cannot write the answer to {prompt.place}: {error}") from error
        del self.pending[index]
        self.errors += filter(None, [error_of(answer)])


class OutputFile(Output):
    """Nothing in it changes before `begin` has found that this job is the one that began it."""

    def __init__(self, path: Path, prompts: list[Prompt], files: ExitStack) -> None:
        self._path, self._progress = path, Path(f"{path.resolve()}.progress")
        self._was_removed = not path.exists()
        files.enter_context(locked(path))
        if path.stat().st_size and not (self._progress.exists() and self._progress.stat().st_size):
            raise FileExistsError("it is not empty, and no unfinished job left it: remove it, or name another file")
        files.enter_context(locked(self._progress))  # a job's output may be removed while it runs
        super().__init__(files.enter_context(path.open("a", encoding="utf-8")), prompts, True)
        self._job: dict[str, Any] = {}
        self._progress_bytes = self._read_progress()
        files.callback(self._remove_progress_if_idle)

    def begin(self, job: Mapping[str, Any], commits: dict[str, str | None]) -> list[int]:
        with failing_as(f"cannot go on with '{self._path}'"):
            names = [*self._job, *job] if self._job else []
            changed = next((name for name in names if self._job.get(name) != job.get(name)), None)
            if changed and not self._was_removed:
                old, new = self._job.get(changed), job.get(changed)
                what = f"{changed} {old}, and not {new}" if changed.startswith("--") else changed
                raise ValueError(f"it was begun with {what}: repeat that command, remove the file, or name another")
            if changed:
                self.pending, self._progress_bytes = {}, 0
            self._stream.truncate(self._read_answers())
            self.pending = {index: answer for index, answer in self.pending.items() if index >= self.written}
            with self._progress.open("ab") as file:
                file.truncate(self._progress_bytes)
            if not self._progress_bytes:
                origin = {"started": self.origin.started.isoformat(), "commits": commits}
                self._append([{"format": _FORMAT, "version": _VERSION, **origin, "job": job}])
                flush(self._progress)
        if self.finished:
            notify(f"going on with '{self._path}': {self.finished} of {len(self.prompts)} answers are finished")
        self.add({})
        return super().begin(job, commits)

    def add(self, answers: dict[int, Answer]) -> None:
        super().add(answers)
        if pending := [{"index": index, "answer": answers[index]} for index in answers if index in self.pending]:
            with failing_as(f"cannot write '{self._progress}'"):
                self._append(pending)

    def end(self) -> None:
        if self.written == len(self.prompts):
            with failing_as(f"cannot write '{self._path}'"):
                flush(self._path)
                self._progress.unlink()
        elif self.finished:
            notify(f"'{self._path}' is unfinished: repeat the command to go on")

    def _read_progress(self) -> int:
        """Return the size of the lines that count."""
        with self._progress.open("rb") as file:
            first = file.readline()
            if not _OPENING.startswith(first[: len(_OPENING)]):
                raise FileExistsError(f"'{self._progress}' is not an {_FORMAT}: move it, or name another output")
            size = len(first)
            try:
                header = json.loads(first) if first.endswith(b"\n") else {}
                if header:
                    check_format(self._progress, header, _FORMAT, _VERSION)
                for line in file:
                    if line.endswith(b"\n"):
                        entry = json.loads(line)
                        self.pending[entry["index"]], size = entry["answer"], size + len(line)
                if not (self.pending or self._path.stat().st_size):
                    return 0  # nothing was finished, so any job may have the output
                self._job = header["job"]
                if not self._was_removed:
                    self.origin = Origin(datetime.fromisoformat(header["started"]), header["commits"])
            except (json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
                raise ValueError(f"'{self._progress}' is damaged: remove it and the output to start again") from error
        return size

    def _read_answers(self) -> int:
        """Count the output's whole lines, and return their size. A line that this job did not write is an error."""
        size = 0
        with self._path.open("rb") as file:
            for line in file:
                is_whole, error = line.endswith(b"\n"), None
                try:
                    prompt = self.prompts[self.written]
                    answer = answer_in(json.loads(line), prompt)
                    is_ours = answer is not None and json_line(prompt, answer).encode().startswith(line)
                    error = error_of(answer or {})
                except (ValueError, LookupError, TypeError):
                    is_ours = line.startswith(b"{") and not is_whole  # torn
                if not is_ours:
                    raise ValueError(f"its line {self.written + 1} is not this job's: move the file, or name another")
                if is_whole:
                    size, self.written = size + len(line), self.written + 1
                    self.errors += [error] if error else []
        return size

    def _append(self, entries: list[dict[str, Any]]) -> None:
        with self._progress.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def _remove_progress_if_idle(self) -> None:
        with suppress(OSError):
            if not (self.pending or self._path.stat().st_size):
                self._progress.unlink()
