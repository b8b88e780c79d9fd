"""Patching a model that ms-swift has loaded."""

import inspect

from swift.template import Template
from swift.template.templates.qwen import Qwen2VLTemplate
from torch import nn

from vlkernels.backends.transformers import patching
from vlkernels.models import architecture_of

# A template may embed the media itself before the model's call. These give what the model's own forward does.
_PLAIN_EMBEDDINGS = (Template._post_encode, Qwen2VLTemplate._post_encode)


def patch_model(model: nn.Module, template: Template) -> None:
    """Patch a policy or a reference, or raise if packs could not give the log-probs that ms-swift would."""
    if not architecture_of(template.config).is_generic:
        _restore_forwards(model)
    elif type(template)._post_encode not in _PLAIN_EMBEDDINGS:
        raise ValueError(
            f"vlkernels runs the model's own forward, but {type(template).__name__} computes its inputs in another "
            "way; run this model without the plugin"
        )
    patching.patch(model, None)


def _restore_forwards(model: nn.Module) -> None:
    """Undo ms-swift's changes to the tuned families, which `patch` would refuse to bypass.

    They serve its padding-free batches, its sequence parallelism, and DeepSpeed on a rank without pixels. Packs need
    none of them.
    """
    for module in model.modules():
        own = vars(module)
        for name in ("forward", "_deepstack_process"):
            if getattr(own.get(name), "__module__", None) == "swift.model.models.qwen":
                del own[name]
        if vars(kind := type(module)).get("_ms_swift_sp_linear_patched"):
            kind.forward = inspect.getclosurevars(kind.forward).nonlocals["origin_forward"]
            delattr(kind, "_ms_swift_sp_linear_patched")
