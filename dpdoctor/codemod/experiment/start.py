"""Begins an experiment, once torch is imported."""

import torch

from dpdoctor.codemod.experiment import conditions, coverage, module_calls, port_facts, port_values, survey, values
from dpdoctor.record.proof import Answers, Experiment


def begin(experiment: Experiment, answers: Answers) -> None:
    coverage.install(torch.compiler.is_compiling)
    coverage.report_to(answers)
    if experiment.watches_for_port:
        port_facts.watch(answers.port_facts)
    if experiment.conditions is not None:
        conditions.impose(experiment.conditions, answers.values)
        if experiment.port is not None:
            port_values.record(experiment.port, answers.values)
        else:
            values.record(answers.values, experiment.conditions.by_step, experiment.conditions.reads_on_host)
    elif experiment.marked:
        survey.install(answers.value_infos)
        module_calls.install(answers.module_calls)
