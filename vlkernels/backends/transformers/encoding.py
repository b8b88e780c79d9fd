"""`encode_prompt`, through the model as the trainer holds it."""

from typing import Any

import torch
from torch import nn

from vlkernels.backends.transformers.job import ModelJob, plan_model_job
from vlkernels.backends.transformers.logprobs import patched_lm
from vlkernels.backends.transformers.wrappers import check_wrappers
from vlkernels.runtime.encoding import check_prompt, prompt_packer, with_features
from vlkernels.runtime.scoring import Scoring
from vlkernels.runtime.tower_code import why_unrepeatable
from vlkernels.runtime.tower_state import is_frozen


@torch.no_grad()
def encode_prompt(model: nn.Module, prompt: Any) -> Any:
    lm, parts, settings = patched_lm(model, "encode_prompt")
    if parts.tower is None or not is_frozen(parts.tower) or why_unrepeatable(parts.tower, trust_new_hooks=True):
        check_prompt(prompt)
        return prompt

    def build() -> _Encoding:
        check_wrappers(lm, parts.tower)
        request = Scoring(prompt_packer(prompt)).request(parts.architecture, settings.cp_size, settings.warn_once)
        return _Encoding(request, parts, settings)

    # Even for a prompt of text: under FSDP this rank must gather the weights with those that have frames.
    job = plan_model_job(build, model, parts, None, settings)
    model(vlk_job=job)
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient
    if why_unrepeatable(parts.tower):  # a hook has just been seen to change something
        return prompt
    return with_features(prompt, job.request.pack.clips, job.features, job.shard.device)


class _Encoding(ModelJob):
    def run(self, lm: Any) -> dict[str, Any]:
        self.features = self.forward.encode(lm, self)
        return {}
