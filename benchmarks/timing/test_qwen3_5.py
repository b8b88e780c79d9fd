"""The update of `test_update.py` on a small Qwen3.5, whose recurrent layers have adapters too."""

import vlkernels as vlk
from benchmarks.timing.results import DEVICE, TOLERANCES
from instruments.reference_workload import GROUP, reference_group
from instruments.steps import flat_gradients
from vlkernels.backends.transformers.demo_models import with_lora
from vlkernels.cli.workload import patched_update, random_group, stock_update
from vlkernels.models.small import small_model, small_processor


def test_update(compare, sized):
    model = with_lora(small_model(small_processor(), recurrent=True).to(DEVICE), 8).train()
    prompt = reference_group(sized(smoke=4, cpu=180, gpu=180), "cpu", grid=(10, 18), config=model.config).prompt
    group = random_group(prompt, GROUP, 14)

    def update(run, model):
        return {"log-probs": run(model, group), "gradients": flat_gradients(model)}

    entries = {
        "vlkernels": lambda: lambda: update(patched_update, vlk.patch(model)),
        "stock": lambda: lambda: update(stock_update, vlk.unpatch(model)),
    }
    case = f"Qwen3.5 update, {group.prompt_tokens:,} prompt tokens, G = {GROUP}"
    compare(case, entries, "stock", rounds=3, tolerance=sized(**TOLERANCES))
