"""Memory at Qwen2.5-VL-7B's sizes, by the number of frames. Run: python -m benchmarks.trace.qwen2_5_vl"""

import torch
import transformers

import vlkernels as vlk
from benchmarks.trace.__main__ import hold
from benchmarks.trace.tables import header, row
from instruments.meter import Meter
from instruments.reference_workload import COMPLETION_TOKENS, GROUP, LORA_RANK, random_model, with_pixels_on_cpu
from instruments.traces import GIB, stock_sample
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora
from vlkernels.cli.workload import GrpoGroup, patched_update, random_group
from vlkernels.planner.model_lookup import BUILT_IN

SIZES = BUILT_IN["Qwen2.5-VL-7B"]
GRID = (36, 66)  # patches of a 1280x720 frame at 501,760 pixels
FRAMES, FEWER_FRAMES = 180, 36
MOST_GROWTH = 1.02  # of the tower's memory between the two


def new_model(layers: int = SIZES.layers) -> transformers.PreTrainedModel:
    assert SIZES.tower is not None
    text = {
        "vocab_size": SIZES.vocabulary,
        "hidden_size": SIZES.width,
        "intermediate_size": SIZES.mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": SIZES.heads,
        "num_key_value_heads": SIZES.kv_heads,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    vision = {"hidden_size": SIZES.tower.width, "out_hidden_size": SIZES.width, "tokens_per_second": 2}
    return random_model(transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision), "meta")


def group_of(config: transformers.PreTrainedConfig, frames: int) -> GrpoGroup:
    """The reference workload as this processor lays it out, at 2 frames a second, with pixels on the meta device."""
    words, patches = list(range(1, 26)), frames // 2 * GRID[0] * GRID[1]
    video = [config.vision_start_token_id, *[config.video_token_id] * (patches // 4), config.vision_end_token_id]
    ids = torch.tensor([words + video + words])
    prompt = {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == config.video_token_id),
        "pixel_values_videos": torch.empty(patches, 1176, device="meta"),
        "video_grid_thw": torch.tensor([[frames // 2, *GRID]]),
        "second_per_grid_ts": torch.tensor([1.0]),
    }
    return random_group(prompt, GROUP, COMPLETION_TOKENS)


def tower_gibibytes(frames: int, trained: bool) -> float:
    """The peak beyond the tower's outputs and their gradients. A trained tower's own gradients are counted."""
    model = new_model(layers=1).requires_grad_(trained)
    prompt = group_of(model.config, frames).prompt
    pixels, tower = prompt["pixel_values_videos"].bfloat16(), vlk.patch(model).model.visual
    with Meter([*model.parameters(), pixels]) as meter:
        output = tower(pixels, prompt["video_grid_thw"])
        excluded = output.last_hidden_state.nbytes + output.pooler_output.nbytes * (1 + trained)
        if trained:
            output.pooler_output.backward(torch.empty_like(output.pooler_output))
    return (meter.peak - excluded) / GIB


def update_gibibytes(patched: bool) -> float:
    """The peak beyond the weights, with LoRA and checkpointing: of the whole group, or of one stock sample."""
    model = with_lora(with_checkpointing(new_model()), LORA_RANK).train()
    group = group_of(model.config, FRAMES)
    if not patched:  # it calls attention once for each window, which takes long to trace and saves it no memory
        tower = model.get_base_model().model.visual
        tower.fullatt_block_indexes = range(len(tower.blocks))
    with Meter([*model.parameters(), *model.buffers()]) as meter:
        if patched:
            patched_update(vlk.patch(model), with_pixels_on_cpu(group))
        else:
            stock_sample(model, group)
    return meter.peak / GIB


def main() -> None:
    figures = {}
    header("Tower", f"{FEWER_FRAMES} frames (GiB)", f"{FRAMES} frames (GiB)")
    for name, trained in (("frozen", False), ("trained", True)):
        few, many = (tower_gibibytes(frames, trained) for frames in (FEWER_FRAMES, FRAMES))
        row(name, f"{few:.3f}", f"{many:.3f}")
        figures[f"The {name} tower at {FRAMES} frames, over {FEWER_FRAMES}"] = many / few, MOST_GROWTH
    print()
    stock = round(update_gibibytes(patched=False), 3)
    hold(figures | {f"{GROUP} completions against one stock sample, GiB": (update_gibibytes(patched=True), stock)})


if __name__ == "__main__":
    main()
