"""Liger-Kernel's patch and ours on one model, in either order. Liger rebinds globals, so this runs in a process."""

import pytest

from tests.support.processes import run_python


def both_patches():
    import liger_kernel.ops.rms_norm
    import torch
    import triton.language as tl
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3, apply_liger_kernel_to_qwen3_vl

    import vlkernels as vlk
    from tests.support import models
    from vlkernels.ops.launching import runtime_range

    if not torch.cuda.is_available():
        liger_kernel.ops.rms_norm.rsqrt = lambda x: tl.rsqrt(x)  # the interpreter has no libdevice
        liger_kernel.ops.rms_norm.range = runtime_range  # and in Triton 3.6 no plain loops
    prompts, groups = [models.prompt(models.video(2))], [models.completions(3, 4)]
    stock = models.new_model(num_hidden_layers=3)
    expected = models.values_and_gradients(stock, models.stock_group_logprobs(stock, prompts, groups))
    batch = models.padded_batch(prompts, groups)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = stock(**batch).loss

    first, second, third = (models.new_model(num_hidden_layers=3) for _ in range(3))
    apply_liger_kernel_to_qwen3_vl(model=first)
    vlk.patch(first)
    apply_liger_kernel_to_qwen3_vl(model=vlk.patch(second))
    apply_liger_kernel_to_qwen3_vl()  # on the classes, as before loading a model
    vlk.patch(third)
    for model in (first, second, third):
        with torch.autograd.profiler.profile() as profile:
            logprobs = vlk.completion_logprobs(model, prompts, groups)
        models.assert_same(models.values_and_gradients(model, logprobs), expected)
        torch.testing.assert_close(model(**batch).loss, loss)
        print(any("LigerRMSNorm" in event.name for event in profile.function_events))

    ids = models.completions(7)[0][None].to(stock.device)
    loss, text = models.new_text_model()(input_ids=ids, labels=ids).loss, models.new_text_model()
    apply_liger_kernel_to_qwen3(model=text, swiglu=False)
    torch.testing.assert_close(vlk.patch(text)(input_ids=ids, labels=ids).loss, loss)


@pytest.mark.slow
def test_both_patches_give_the_stock_values():
    output = run_python(f"import tests.conftest; from {__name__} import both_patches; both_patches()")
    assert output.split() == ["True", "True", "False"]
