"""What one update does in a verl engine, to be compared between the switch on and off."""

import logging
import re
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes
from verl.utils import tensordict_utils as tu
from verl.utils.metric import reduce_metrics

from tests.integrations.trainers.comparing import differences
from tests.support.ranks import run_ranks

LOSS_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean")


@contextmanager
def gradients_of(engine):
    """By Transformers' names, as they are at the optimizer's step."""
    found, step = {}, engine.optimizer_step

    def keep():
        if hasattr(engine, "bridge"):
            found.update(_megatron_gradients(engine))
        else:
            named = engine.module.named_parameters()
            found.update({name: p.grad.full_tensor().clone() for name, p in named if p.grad is not None})
        return step()

    engine.optimizer_step = keep
    yield found
    del engine.optimizer_step


def _megatron_gradients(engine):
    weights = {parameter: parameter.data for parameter in engine.module[0].parameters()}
    for parameter in weights:  # so that Bridge exports them
        parameter.data = parameter.main_grad.clone() if parameter.requires_grad else torch.zeros_like(parameter)
    pairs = [tuple(pair)[:2] for pair in engine.bridge.export_hf_weights(engine.module, show_progress=False)]
    for parameter, weight in weights.items():
        parameter.data = weight
    return dict(pairs)


def run_side(on, ranks, function, *arguments):
    """Recording for NCCL's rules sees every op and is slow, so it is kept for our own ranks that communicate."""
    return run_ranks(ranks, function if on and ranks > 1 else partial(_unrecorded, function), on, *arguments)


def _unrecorded(function, *arguments):
    with _disable_current_modes():
        return function(*arguments)


def comparable(metrics):
    return {name: float(value) for name, value in metrics.items() if not re.search("perf/|mfu|^tim", name)}


def update(worker, batch):
    """The gradients and metrics, on the ranks that report them."""
    with gradients_of(worker.engine) as gradients:
        output = worker.train_mini_batch(batch)
    return None if output is None else (gradients, comparable(reduce_metrics(tu.get(output, "metrics"))))


def errors_of(case, got, wanted):
    """Each gradient's relative error, and each metric's: relative, or absolute if it is below one."""
    (gradients, metrics), (stock_gradients, stock_metrics) = got, wanted
    assert metrics.keys() == stock_metrics.keys() and gradients.keys() == stock_gradients.keys()
    errors = differences(gradients, stock_gradients)
    errors |= {name: abs(metrics[name] - value) / max(abs(value), 1) for name, value in stock_metrics.items()}
    return {f"{case}: {name}": error for name, error in errors.items()}


def sizes_at(model, suffix):
    """A list that gets the rows of each call of the first module whose name ends so, unless backward makes it."""
    sizes = []
    module = next(module for name, module in model.named_modules() if name.endswith(suffix))

    def note(_, inputs):
        if torch._C._current_graph_task_id() == -1:
            sizes.append(inputs[0].shape[:-1].numel())

    module.register_forward_pre_hook(note)
    return sizes


def messages():
    """A list that gets what the adapter logs in this process."""
    lines, handler = [], logging.Handler(logging.INFO)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vlkernels").addHandler(handler)
    return lines
