"""ms-swift's GRPO trainer, with each video of a generation decoded once and the engine's prompts checked."""

from unittest import mock

import torch
import torch.distributed as dist
from swift.infer_engine.protocol import RequestConfig, RolloutInferRequest, RolloutOutput
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
from swift.rl_core.data import GRPOSample
from swift.rlhf_trainers.utils import encode_sample

from vlkernels.integrations.swift import advice
from vlkernels.integrations.swift.engine_prompts import check_engine_prompts
from vlkernels.integrations.swift.samples import Media
from vlkernels.integrations.swift.template import decode_side_by_side
from vlkernels.integrations.swift.videos import keeping_videos


class CheckedGRPOTrainer(MegatronGRPOTrainer):
    """Changes the rollouts alone, and leaves the update to ms-swift."""

    _media: Media | None = None

    def _generate_and_score_completions(self, inputs: list[dict[str, object]]) -> object:
        if self.unwrapped_models[0].training:
            self._buffered_inputs = None  # frees the last generation's videos before the next ones are decoded
        media = Media(self.template, self.config.params_dtype)
        with mock.patch.multiple(self, _media=media), keeping_videos():
            decode_side_by_side(media.template, inputs)
            return super()._generate_and_score_completions(inputs)

    def _generate_completions(self, samples: list[GRPOSample]) -> list[GRPOSample]:
        if self._media is not None and self.args.vllm_max_model_len:
            prompts = (encode_sample(s, self._media.template, encode_prompt_only=True) for s in samples)
            longest = torch.tensor(max((len(prompt["input_ids"]) for prompt in prompts), default=0), device=self.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX)
            advice.check_engine_length(self.args, int(longest))
        return super()._generate_completions(samples)

    def _rollout(self, samples: list[GRPOSample]) -> list[RolloutOutput]:
        return self._checked(self.samples2requests(samples), super()._rollout(samples))

    def _rollout_requests(
        self, requests: list[RolloutInferRequest], request_config: RequestConfig
    ) -> list[RolloutOutput]:
        return self._checked(requests, super()._rollout_requests(requests, request_config))

    def _checked(self, requests: list[RolloutInferRequest], outputs: list[RolloutOutput]) -> list[RolloutOutput]:
        if self.args.is_multimodal:  # or the engine runs the template's own ids, and expands nothing
            media = self._media or Media(self.template, self.config.params_dtype)
            check_engine_prompts(media, requests, outputs, self.args.vllm_mode)
        return outputs
