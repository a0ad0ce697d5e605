"""Writes and proves a search's ports, all from one run of the script."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cached_property

from dpdoctor.analysis.endings import ran
from dpdoctor.codemod.project import Project, texts_of
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.porting import PortProver, python_arguments, study_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Verdict, failure_of
from dpdoctor.launch.target import Target
from dpdoctor.record.porting import PROOF_RANKS
from dpdoctor.strategies.ddp.memory import BUCKET_VIEW
from dpdoctor.strategies.ddp.porting.port import Port, port_of
from dpdoctor.strategies.ddp.porting.script import Study
from dpdoctor.strategies.ddp.porting.wrappers import Wrapping
from dpdoctor.strategies.fsdp.porting import fsdp_port_of


class Ports:
    def __init__(self, runner: Runner, target: Target, project: Project) -> None:
        self._runner, self._target, self._project = runner, target, project
        # Which way of joining the ranks' losses the ports take.
        self._attempt = 0

    @cached_property
    def _study(self) -> Study:
        python_arguments(self._target)
        self._runner.progress("watching the script for its port")
        return study_of(self._runner, self._target, self._project, unlimited=True)

    @cached_property
    def _prover(self) -> PortProver:
        return PortProver(self._runner, self._target, self._study)

    def write(self, kind: str, patched: Mapping[str, bytes]) -> Port:
        """Return the port of these files, or raise NoPatch. A port that may go wrong later is refused."""
        if not ran(run := unless_interrupted(self._study.run)):
            raise NoPatch(f"While it was watched, the script {failure_of(run)}.")
        if kind == "fsdp2":
            port = fsdp_port_of(self._study, patched, self._attempt)
        else:
            wrapping = Wrapping({BUCKET_VIEW: "True"}, shards_optimizer=kind == "zero")
            port = port_of(self._study, wrapping, patched, self._attempt)
        if port.doubts:
            raise NoPatch(f"The port may be unsafe. {port.doubts[0]} `dpdoctor fix --ddp --unsafe` writes it.")
        return port

    def prove(self, port: Port, files: Mapping[str, bytes], rows_a_rank: int = 2) -> Verdict:
        return self._prover.prove(port, texts_of(files), PROOF_RANKS * rows_a_rank)

    def join_losses_otherwise(self, port: Port) -> bool:
        """Have later ports join the ranks' losses in another way than this one. Return False if there is none."""
        with contextlib.suppress(NoPatch):
            if port_of(self._study, attempt=self._attempt + 1).joinings != port.joinings:
                self._attempt += 1
                return True
        return False
