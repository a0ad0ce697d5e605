"""Chooses between the forms of a target."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dpdoctor.commands.settings import Options
from dpdoctor.errors import BadInput
from dpdoctor.launch.synthetic import BAD_MODEL, library_and_name, synthetic_target
from dpdoctor.launch.target import Target, parse_target
from dpdoctor.record.run import Run
from dpdoctor.record.skipping import FIRST_STEPS

BATCH = "{batch}"


@dataclass(frozen=True)
class Request:
    """A target as it was asked for. `{batch}` may stand anywhere in its arguments or input shapes."""

    words: Sequence[str] = ()
    model: str | None = None
    inputs: Sequence[str] = ()
    loss: str | None = None
    optimizer: str | None = None

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Request:
        """Parse a target from a settings file, where `--model` and its options stand among the words."""
        if not words or not words[0].startswith(("--model", "--input", "--loss", "--optimizer")):
            return cls(words)
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for name in ("model", "loss", "optimizer"):
            parser.add_argument(f"--{name}")
        parser.add_argument("--input", dest="inputs", action="append", default=[])
        try:
            given, rest = parser.parse_known_args(words)
        except argparse.ArgumentError as error:
            raise BadInput(f"In the target {shlex.join(words)}: {error}.") from None
        return cls(rest, **vars(given))

    @property
    def takes_batch(self) -> bool:
        return any(BATCH in word for word in (*self.words, *self.inputs))

    @property
    def chooses_inputs(self) -> bool:
        """Return whether the target is a published model that is left to say what its inputs are."""
        return self.model is not None and not self.inputs and library_and_name(self.model) is not None

    def target(self, options: Options, batch: int | None = None) -> Target:
        words, inputs = (
            [word if batch is None else word.replace(BATCH, str(batch)) for word in group]
            for group in (self.words, self.inputs)
        )
        if self.model is None:
            if inputs or self.loss or self.optimizer:
                raise BadInput(
                    "--input, --loss and --optimizer go with --model.", "A script's own options come after its name."
                )
            return parse_target(words)
        if words:
            raise BadInput(
                f"Give --model or {words[0]}, not both.", "A script's own --model option comes after its name."
            )
        steps = options.steps if isinstance(options.steps, int) else FIRST_STEPS
        loss, optimizer = self.loss or "cross-entropy", self.optimizer or "adam"
        return synthetic_target(self.model, inputs, loss, optimizer, steps, batch)


def refuse_bad_model(run: Run) -> None:
    """Raise `BadInput` if `--model` named no model. Only the script's process can import it and find that out."""
    error = run.script.error
    if error is not None and error.type == BAD_MODEL and run.script.argv[:1] == ["--model"]:
        cause, _, way_out = error.message.partition("\n")
        raise BadInput(cause, way_out)


def hint_at_misplaced_options(run: Run, own_options: Collection[str]) -> None:
    """Add a note if the script exited before it used a GPU, and one of its arguments is dpdoctor's option."""
    error = run.script.error
    if error is None or run.highest_peak or (error.file is not None and "arg" not in error.type.lower()):
        return
    ours = [name for word in run.script.argv[1:] if (name := word.partition("=")[0]) in own_options]
    if ours and run.script.argv[0] != "--model":
        run.notes.append(
            f"If you meant {ours[0]} for dpdoctor, put it before {run.script.argv[0]}: "
            "all that follows goes to the script."
        )
