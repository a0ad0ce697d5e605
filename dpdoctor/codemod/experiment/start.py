"""Begins an experiment, once torch is imported."""

import torch

from dpdoctor.codemod.experiment import conditions, coverage, survey, values
from dpdoctor.record.proof import Answers, Experiment
from dpdoctor.tracker.session import Session


def begin(experiment: Experiment, session: Session) -> None:
    session.ending.answers = answers = Answers()
    if experiment.conditions is not None:
        conditions.impose(experiment.conditions, answers.values)
        values.record(answers.values)
        coverage.install(torch.compiler.is_compiling)
        coverage.report_to(answers)
    elif experiment.marked:
        survey.install(answers.sights)
        session.before_drain.append(lambda: survey.list_files(answers))
