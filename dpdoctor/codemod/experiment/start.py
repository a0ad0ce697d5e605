"""Begins an experiment, once torch is imported."""

import torch

from dpdoctor.codemod.experiment import conditions, coverage, module_calls, survey, values
from dpdoctor.record.proof import Answers, Experiment


def begin(experiment: Experiment, answers: Answers) -> None:
    coverage.install(torch.compiler.is_compiling)
    coverage.report_to(answers)
    if experiment.conditions is not None:
        conditions.impose(experiment.conditions, answers.values)
        values.record(answers.values, experiment.conditions.by_step)
    elif experiment.marked:
        survey.install(answers.value_infos)
        module_calls.install(answers.module_calls)
