import torch
import transformers


def stock_model(folder):
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


def by_checkpoint_name(model, experts_apart=False):
    """The gradients. A text MoE's checkpoint has each expert's weights apart."""
    gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    for name in [
        name for name in gradients if ".experts." in name and (experts_apart or name.startswith("model.layers"))
    ]:
        experts, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(gradients.pop(name)):
            for part, gradient in zip(parts, expert.chunk(len(parts)), strict=True):
                gradients[f"{experts}.{index}.{part}.weight"] = gradient
    return gradients


def differences(got, wanted):
    """Each tensor's largest error, over the largest value in it or a hundredth of the largest in any."""
    floor = max(value.abs().max() for value in wanted.values()) / 100
    assert floor > 0
    errors = {}
    for name, value in wanted.items():
        theirs = got[name] if got[name].shape == value.shape else got[name].mT  # checkpoints transpose the experts
        errors[name] = ((theirs - value).abs().max() / value.abs().max().clamp(min=floor)).item()
    return errors


def assert_small(errors, record_property):
    record_property("error", max(errors.values()))
    large = {name: error for name, error in errors.items() if not error < 1e-4}
    assert not large, f"{len(large)} of {len(errors)} are over 1e-4: {sorted(large.items())}"
