"""The runner on mcore-bridge's models, which hold Transformers' own tower whole on every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vlkernels.backends.megatron.attention import unsupported_settings
from vlkernels.backends.megatron.delta_net import adopt_delta_net, is_megatrons_delta_net, project_by_key_head
from vlkernels.backends.megatron.specs import with_core_attention
from vlkernels.backends.megatron.whole_tower import WholeTowerRunner
from vlkernels.frameworks import environment
from vlkernels.frameworks.hooks import MCORE_BRIDGE_USES_DELTA_NET
from vlkernels.frameworks.requirements import MCORE_BRIDGE
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.models import FAMILIES, architecture_of, megatron_refusal
from vlkernels.runtime.job import Job

if TYPE_CHECKING:
    from mcore_bridge.model.register import ModelMeta
    from transformers import PreTrainedConfig


_HOOKS = (
    "mcore_bridge.model.register.ModelLoader.build_model",
    "mcore_bridge.model.register.ModelLoader.get_transformer_layer_spec",
    *(hook for family in FAMILIES if family.megatron for hook in family.megatron.mcore_bridge_hooks),
    "mcore_bridge.model.register.MODEL_MAPPING",
)


class McoreBridgeRunner(WholeTowerRunner):
    def angles(self, job: Job) -> Tensor:
        if (gpt := self.gpt).position_embedding_type != "mrope":
            return super().angles(job)
        return gpt.rotary_pos_emb(job.positions[:, None], gpt.mrope_section, gpt.config.mrope_interleaved)


class _PackingLoader:
    """Extends one of mcore-bridge's loaders, which may also build models of no family of ours."""

    config: Any

    def get_transformer_layer_spec(self, vp_stage: int | None = None) -> Any:
        spec = super().get_transformer_layer_spec(vp_stage)  # type: ignore[misc]
        return with_core_attention(spec) if self._is_supported() else spec

    def build_model(self, *args: object, **kwargs: object) -> Any:
        model = super().build_model(*args, **kwargs)  # type: ignore[misc]
        if self._is_supported():
            architecture = architecture_of(self.config.hf_config)
            # With its padding, which this library's own log-probs count too.
            vocabulary = replace(architecture.vocabulary, size=getattr(model, "language_model", model).vocab_size)
            chunk = environment.vision_chunk() or DEFAULT_CHUNK_PATCHES
            for module in filter(is_megatrons_delta_net, model.modules()):
                adopt_delta_net(module, project_by_key_head)
            McoreBridgeRunner(model, replace(architecture, vocabulary=vocabulary), chunk, "visual.visual").install()
        return model

    def _is_supported(self) -> bool:
        return not reasons_to_stay_stock(self.config.hf_config, vars(self.config))


def reasons_to_stay_stock(hf_config: "PreTrainedConfig", settings: Mapping[str, object]) -> list[str]:
    """List why the model is built without us. With a tower, an unsupported setting is left to raise an error."""
    if reason := megatron_refusal(hf_config):
        return [reason]
    architecture = architecture_of(hf_config)
    if architecture.delta_net and not MCORE_BRIDGE.require(MCORE_BRIDGE_USES_DELTA_NET)[0]:
        return ["USE_MCORE_GDN is off"]
    given = {name: value for name, value in settings.items() if value is not None}
    return [] if architecture.geometry else [f"--{name} is {given[name]}" for name in unsupported_settings(given)]


def registered_models() -> list["ModelMeta"]:
    """Return mcore-bridge's entries for the tuned families. This changes nothing."""
    *_, models = MCORE_BRIDGE.require(*_HOOKS)
    ours = {model_type for family in FAMILIES for model_type in family.classes}
    return [meta for meta in models.values() if ours & set(meta.model_types)]


def extend_loaders(models: Sequence["ModelMeta"]) -> None:
    for meta in models:
        if not issubclass(meta.loader, _PackingLoader):
            meta.loader = type(meta.loader.__name__, (_PackingLoader, meta.loader), {})
