"""A derivative that we do not have raises, and is never dropped."""

import ast
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import vlkernels as vlk
from tests.support import models
from tests.support.attention import DEVICE
from vlkernels.doctor.cases import fused_cases
from vlkernels.ops import delta_net, lora, rotary
from vlkernels.ops.attention.memo import Memo, attention_with_memo
from vlkernels.ops.tiled import tiled

MASK = vlk.Mask.causal([4])


def kernel(name):
    case = fused_cases(2, torch.float32, torch.device(DEVICE), vocabulary=64)[name]
    return lambda *inputs: case.function("triton", *inputs), case.inputs


def random(*shapes):
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


OPS = {
    "attention": lambda: (lambda q: vlk.attention(q, q, q, MASK), random((4, 1, 16))),
    "memo": lambda: (lambda q: attention_with_memo(q, q, q, MASK._table, 1.0, "auto", Memo()), random((4, 1, 16))),
    "lora": lambda: (lambda x, w: lora.project(x, [lora.Projection(w)], x.dtype), random((2, 4), (4, 4))),
    "tiled": lambda: (lambda x: tiled(torch.sin, x, [], 2), random((1, 4, 2))),
    "convolve": lambda: (lambda *x: delta_net.convolve(*x, [3], "torch"), random((3, 2), (2, 4), (1, 3, 2))),
} | {
    name: lambda name=name: kernel(name)
    for name in ("add_layer_norm", "rotary", "gelu", "rms_norm", "swiglu", "norm_rotary", "place_rows", "logprob")
}


def total(result):
    return result.sum() if isinstance(result, torch.Tensor) else sum(part.sum() for part in result)


@pytest.mark.parametrize("name", OPS)
def test_an_op_refuses_a_graph_of_its_backward(name):
    """A sum's gradient needs no gradient itself, which is the case that `once_differentiable` misses."""
    function, inputs = OPS[name]()
    inputs = [x.requires_grad_() for x in inputs]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total(function(*inputs)), inputs, create_graph=True)


@pytest.mark.parametrize("name", ["attention", "convolve", "gelu"])
def test_forward_mode_is_refused(name):
    function, inputs = OPS[name]()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(function, tuple(inputs), tuple(inputs))
    out = function(*(x.requires_grad_() for x in inputs))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.autograd.grad(out, inputs, forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))


@pytest.mark.parametrize("budget", ["auto", "off"])
def test_a_gradient_penalty_on_the_model_is_refused(budget):
    model = vlk.patch(models.with_lora(models.new_text_model(), "all-linear"), activation_budget=budget)
    trained, ids = [p for p in model.parameters() if p.requires_grad], models.completions(20)[0][None].to(DEVICE)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(
            vlk.completion_logprobs(model, [{"input_ids": ids}], [[ids[0]]]).sum(), trained, None, True, True
        )
    with pytest.raises(RuntimeError, match="no second derivative"):
        model(input_ids=ids, labels=ids).loss.backward(create_graph=True)


def test_learned_rotary_tables_get_their_gradient():
    qkv, weight, angles = (x.requires_grad_() for x in random((3, 3, 2, 16), (16,), (3, 8)))

    def gradient(backend):
        tables = angles.repeat(1, 2).cos(), angles.repeat(1, 2).sin()
        q, k, _ = rotary.rotate_qkv(qkv, *tables, backend)
        return torch.autograd.grad(total([k, rotary.norm_rotate(q, weight, 1e-6, *tables, backend)]), angles)

    torch.testing.assert_close(gradient("triton"), gradient("torch"))


def test_every_backward_in_the_package_is_marked():
    """Those that need several ranks are covered here, and so is any new one."""
    backwards = [
        (path.name, [ast.unparse(decorator) for decorator in node.decorator_list])
        for path in Path(vlk.__file__).parent.rglob("*.py")
        if "ctx" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and node.name in ("backward", "_differentiate")
        and "ctx" in [argument.arg for argument in node.args.args]
    ]
    assert {"ring.py", "communicator.py"} <= {name for name, _ in backwards}
    assert [name for name, decorators in backwards if "first_order" not in decorators] == []
