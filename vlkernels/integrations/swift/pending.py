import os


def pack_samples():
    value = os.environ.get("VLKERNELS_PACK_SAMPLES", "")
    return int(value) if value else None


def check_transformers():
    pass


def patch_tower(visual, settings):
    from vlkernels.integrations.hf import tower, vision_block
    from vlkernels.integrations.hf.replacement import Replacement

    for module, function in [
        (visual, tower.tower_forward),
        (visual.patch_embed, vision_block.patch_embed_forward),
        *((block, vision_block.block_forward) for block in visual.blocks),
        *((block.attn, vision_block.attention_forward) for block in visual.blocks),
    ]:
        Replacement(module, function, settings).install()
