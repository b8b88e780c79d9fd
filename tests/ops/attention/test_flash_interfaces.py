"""Which flash-attn is used, where modules of several generations are installed. CI also compiles the real fourth."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

from vlkernels.ops.attention import library_flash


@torch.library.custom_op("flash_stand_in::forward", mutates_args=())
def second_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> Tensor:  # fmt: skip
    return q.clone()


@torch.library.custom_op("flash_stand_in::positional_forward", mutates_args=())
def early_third_forward(q: Tensor, k: Tensor, v: Tensor, k_new: Tensor, softmax_scale: float, causal: bool) -> Tensor:
    return q.clone()


def module(forward, backward=lambda *_, **__: None):
    return SimpleNamespace(
        _flash_attn_forward=forward, _flash_attn_fwd=forward, _flash_attn_backward=backward, _flash_attn_bwd=backward
    )


SECOND = {"flash_attn.flash_attn_interface": module(second_forward)}
# The ways in which those of flash-attn 2.8 differ: no `return_lse` or `dq`, arguments without defaults, `causal`.
EARLY = [
    {"flash_attn.cute.interface": module(lambda q, k, v, softmax_scale=None, causal=False: None)},
    {"flash_attn.cute.interface": module(lambda *_, **__: None, lambda *_, softmax_scale=None, causal=False: None)},
    {"flash_attn_interface": module(early_third_forward)},
    {"flash_attn_interface": module(lambda *_, **__: None, lambda *_, causal, **__: None)},
    {"flash_attn_interface": SimpleNamespace()},
]


def generations(monkeypatch, modules, capability=9):
    for name, *_ in library_flash.GENERATIONS.values():
        monkeypatch.setitem(sys.modules, name, modules.get(name))
    return [library.generation for library in library_flash.installed.__wrapped__(capability)]


@pytest.mark.parametrize("early", EARLY)
def test_an_interface_that_does_not_take_our_calls_hides_no_other(early, monkeypatch):
    assert generations(monkeypatch, SECOND | early) == [2]


def test_each_generation_that_fits_the_gpu_is_a_candidate(monkeypatch):
    modules = SECOND | dict.fromkeys(
        ("flash_attn.cute.interface", "flash_attn_interface"), module(lambda *_, **__: None)
    )
    assert [generations(monkeypatch, modules, major) for major in (7, 8, 9, 10)] == [[], [3, 2], [4, 3, 2], [4, 2]]
