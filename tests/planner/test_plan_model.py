"""The planner's counts against the real processor, models and partition rules, and its peaks against traces."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vlkernels as vlk
from instruments import iteration_cases, plan_cases
from instruments.fsdp2_runs import prepared, trace_of
from instruments.planned_iterations import trace_iteration
from instruments.planned_runs import planned_config
from instruments.reference_workload import random_model
from tests.support.models import new_text_model, processor, qwen2_5_vl_processor, tiny_frames
from vlkernels.distributed.all_to_all import best_ulysses_size
from vlkernels.integrations import regroup
from vlkernels.planner.layouts import ulysses_size, valid_layouts, work_of
from vlkernels.planner.model_lookup import BUILT_IN, find_model
from vlkernels.planner.prompt_size import PromptSize, frame_token_budget, image_token_budget, video_prompt, with_images
from vlkernels.planner.run import Rates
from vlkernels.planner.search import Estimator, largest, peak_of
from vlkernels.planner.step_time import forward_passes, step_seconds
from vlkernels.planner.weights import fsdp2_trained

TOWER = BUILT_IN["Qwen3-VL-8B"].tower


def test_the_peaks_are_within_a_tenth_of_the_traced_ones():
    errors = plan_cases.errors(plan_cases.SEEN + plan_cases.HELD_OUT)
    assert len(set(plan_cases.HELD_OUT) - set(plan_cases.SEEN)) >= 10
    assert {case: error for case, error in errors.items() if abs(error) > 0.1} == {}


def test_an_iterations_counts_are_within_a_tenth_of_the_traced_ones():
    traces = iteration_cases.stored_traces()
    assert {*iteration_cases.SEEN, *iteration_cases.HELD_OUT} <= traces.keys()
    assert {trace["kept"] for trace in traces.values()} == {True, False}
    for case, trace in traces.items():
        assert max(map(abs, iteration_cases.errors(case).values())) <= 0.1, case
        assert iteration_cases.planned_counts(*plan_cases.parse(case))["kept"] == trace["kept"], case


@pytest.mark.parametrize("workload", iteration_cases.REFERENCE.values())
def test_the_first_choice_is_within_a_tenth_of_the_best_traced_layout(workload):
    seconds = iteration_cases.traced_seconds(workload)
    assert len(seconds) == len(iteration_cases.LAYOUTS)
    assert seconds[iteration_cases.first_choice(workload)] <= 1.1 * min(seconds.values())


def test_a_new_trace_of_an_iteration_has_the_planned_counts():
    """So that a change in the sampler or in kept prompts shows here, before the stored traces are made again."""
    run, layout = shallow("--trainer trl --model 8B --gpu-memory 20 --lora-rank 32 --frames 64 --cp 2", 4)
    traced = trace_iteration(run, layout)._asdict()
    assert iteration_cases.planned_counts(run, layout) == pytest.approx(traced, rel=0.1)


def test_the_budget_keeps_what_it_kept_in_the_traces():
    budgeted = [case for case in plan_cases.SEEN + plan_cases.HELD_OUT if "--activation-budget" in case]
    assert {case: plan_cases.planned_step(case) for case in budgeted} == plan_cases.traced_steps()


def shallow(arguments, layers):
    run, layout = plan_cases.parse(arguments)
    model = replace(run.model, layers=layers, tower=replace(run.model.tower, depth=1, deepstack=0))
    return replace(run, model=model, prompt=replace(run.prompt, tower=model.tower)), layout


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ("--model 8B --lora-rank 32 --activation-budget 12.5 --cp 4", range(1, 4)),
        pytest.param(
            "--model Qwen3.5-4B --activation-budget 24 --turns 3 --cp 2", range(4, 13), marks=pytest.mark.slow
        ),
    ],
)
def test_a_new_trace_has_the_planned_choice_peak_and_flops(arguments, steps):
    """So that a change in the runtime's sizes shows here, before the stored traces are made again."""
    run, layout = shallow(f"--trainer trl --max-pixels 501760 {arguments}", 4)
    traced, planned = trace_of(run, layout), peak_of(run, layout, rollout=False)
    assert traced.step == planned.checkpoints.level
    assert traced.step in steps
    assert sum(planned.parts) == pytest.approx(traced.peak, rel=0.1)
    only_flops = replace(run, rates=Rates(1e-3, 1e9, 1e9, 1e9, 1e9))
    flops = 1e9 * step_seconds(only_flops, layout, planned.checkpoints) / work_of(run, layout).per_step
    assert flops == pytest.approx(traced.flops, rel=0.1)


@pytest.mark.parametrize(
    ("source", "max_pixels"), [((1080, 1920), None), ((1080, 1920), 501_760), ((90, 50), None), ((6000, 4000), None)]
)
def test_an_images_tokens_are_the_processors(source, max_pixels):
    def tokens(most):
        image = torch.empty(3, *source, dtype=torch.uint8, device="meta")
        size, plain = {"shortest_edge": 65_536, "longest_edge": most}, {"do_rescale": False, "do_normalize": False}
        text = "<|vision_start|><|image_pad|><|vision_end|>"
        return len(processor()(text=[text], images=[image], size=size, **plain)["input_ids"][0])

    planned = with_images(PromptSize(0), TOWER, 1, source, max_pixels)
    assert planned.tokens == tokens(max_pixels or 16_777_216) == tokens(1024 * image_token_budget(planned))


@pytest.mark.parametrize(
    ("frames", "source", "max_pixels", "fps"),
    [
        (180, (720, 1280), 501_760, 2),
        (180, (720, 1280), None, 2),
        (8, (1920, 1080), 200_000, 2),
        (7, (500, 300), 200_000, 2),  # not shrunk: transformers 5.17 would leave the repeated frame out of the budget
        (230, (100, 130), 501_760, 2),
        (64, (2160, 3840), None, 0.05),
        pytest.param(40, (20, 300), None, 4, marks=tiny_frames),
        (2, (33, 40), None, 2),
    ],
)
def test_patches_and_tokens_are_the_processors(frames, source, max_pixels, fps):
    """The small processor has one token for each digit and mark of a timestamp, as Qwen's vocabulary does."""
    size = {"size": {"shortest_edge": 4096, "longest_edge": max_pixels * (frames + frames % 2)}} if max_pixels else {}
    real = processor()(
        text=["<|video_pad|>"],
        videos=[torch.empty(frames, 3, *source, dtype=torch.uint8, device="meta")],
        video_metadata=[{"total_num_frames": frames, "fps": fps, "frames_indices": list(range(frames))}],
        do_sample_frames=False,
        do_rescale=False,
        do_normalize=False,
        return_tensors="pt",
        **size,
    )
    planned = video_prompt(TOWER, frames, source, max_pixels, 0, fps)
    assert real["video_grid_thw"].tolist() == [[planned.pairs, *(side // 16 for side in planned.size)]]
    assert (planned.patches, planned.tokens) == (len(real["pixel_values_videos"]), real["input_ids"].numel())


@pytest.mark.parametrize("max_pixels", [None, 501_760])
def test_a_limit_on_each_frame_gives_the_processors_tokens(max_pixels):
    real = qwen2_5_vl_processor()(
        text=["<|vision_start|><|video_pad|><|vision_end|>"],
        videos=[torch.empty(40, 3, 720, 1280, dtype=torch.uint8, device="meta")],
        size={"shortest_edge": 3136, "longest_edge": max_pixels or 12_845_056},
        **dict.fromkeys(("do_sample_frames", "do_rescale", "do_normalize"), False),
    )
    tower = BUILT_IN["Qwen2.5-VL-7B"].tower
    planned = video_prompt(tower, 40, (720, 1280), max_pixels, 0, 2)
    assert planned.tokens == len(real["input_ids"][0])
    assert video_prompt(tower, 40, (720, 1280), frame_token_budget(planned) * 28**2, 0, 2).size == planned.size


@pytest.mark.parametrize("frames", [16, 50, 180, 333, 768])
def test_the_pasted_limit_gives_the_planned_size(frames):
    planned = video_prompt(TOWER, frames, (720, 1280), None, 0, 2)
    assert video_prompt(TOWER, frames, (720, 1280), frame_token_budget(planned) * 1024, 0, 2).size == planned.size


@pytest.mark.parametrize("name", ["2B", "30B-A3B", "Qwen3.5-4B", "Qwen3.5-35B-A3B", "Qwen2.5-VL-7B"])
def test_parameters_are_those_of_transformers_and_a_saved_config_reads_back(name, tmp_path):
    model = replace(find_model(name), layers=4, name=str(tmp_path))
    planned_config(model).save_pretrained(tmp_path)
    assert find_model(str(tmp_path)) == find_model(str(tmp_path / "config.json")) == model
    real = sum(weight.numel() for weight in random_model(planned_config(model), "meta").parameters() if weight.ndim > 1)
    assert model.parameters == real


def test_each_built_in_model_has_the_size_that_its_name_says():
    """A name rounds, and may leave out the tower."""
    for name, model in BUILT_IN.items():
        total, *active = (1e9 * float(size) for size in re.findall(r"([\d.]+)B", name))
        counts = model.parameters, model.parameters - model.tower_parameters
        assert any(total == pytest.approx(count, rel=0.13) for count in counts), name
        idle = model.layers * (model.experts - model.experts_per_token) * model.mlp_parameters
        assert all(size == pytest.approx(model.parameters - model.tower_parameters - idle, rel=0.15) for size in active)


@pytest.mark.parametrize("arguments", ["--model 8B --gpus 48", "--model 30B-A3B --gpus 24 --gpus-per-node 6 --ep 1"])
def test_ulysses_sizes_are_those_that_attention_picks(arguments):
    run, _ = plan_cases.parse(f"{arguments} --cp 1")
    sizes = set()
    for layout in valid_layouts(run):
        groups = layout.tp * layout.cp  # the CP groups lie one after another, and each picks for itself
        if run.gpus_per_node % groups == 0 or groups % run.gpus_per_node == 0:
            nodes = [rank * layout.tp // run.gpus_per_node for rank in range(layout.cp)]
            sizes.add(size := ulysses_size(run, layout))
            assert size == best_ulysses_size(nodes, run.model.heads // layout.tp, run.model.kv_heads // layout.tp)
    assert len(sizes) > 1


@pytest.mark.parametrize(("batch", "steps", "cap"), [(128, 1, None), (128, 1, 5), (16, 4, None), (32, 4, 3)])
def test_packs_are_the_plugins(batch, steps, cap):
    run, layout = plan_cases.parse(f"--model 8B --global-batch {batch} --steps-per-generation {steps} --cp 2")
    work, model = work_of(replace(run, pack_samples=cap), layout), vlk.patch(new_text_model())
    store = regroup.SampleStore(model.config)
    samples = [store.read([row // run.group] * 20 + [row], [1]) for row in range(batch // layout.dp)]
    packs = regroup.cut_packs(model, samples, most_samples=cap, same_cuts=True).packs
    assert (work.per_step, work.samples) == (len(packs), max(len(pack.rows) for pack in packs))


@settings(max_examples=100)
@given(st.lists(st.integers(0, 1000), max_size=60), st.integers(-5, 20_000), st.integers(1, 80))
def test_the_search_finds_the_last_number_that_fits(steps, room, first):
    sizes = [sum(steps[: count + 1]) for count in range(len(steps))]
    assert largest(len(sizes), lambda n: sizes[n - 1] - room, first) == sum(size <= room for size in sizes)


def seconds(arguments):
    run, layout = plan_cases.parse(f"--model 8B --lora-rank 32 --max-pixels 501760 --activation-budget off {arguments}")
    return Estimator(run).estimate(layout).seconds


def test_a_larger_budget_is_faster():
    times = [seconds(f"--trainer trl --cp 4 --activation-budget {size}") for size in ("off", 14, 18, 40, 70)]
    assert times == sorted(set(times), reverse=True)


@pytest.mark.parametrize(
    ("arguments", "passes"),
    [
        ("", 2),
        ("--stock", 3),
        ("--steps-per-generation 2", 3),
        ("--trainer verl", 1),
        ("--trainer verl --stock", 2),
        ("--trainer trl", 1),
        ("--trainer trl --beta 0.04", 2),
        ("--beta 0", 1),
    ],
)
def test_an_on_policy_step_has_no_old_pass(arguments, passes):
    assert forward_passes(plan_cases.parse(f"--model 8B --cp 1 {arguments}")[0]) == passes


def test_the_estimate_charges_for_flops_traffic_and_bubbles():
    assert seconds("--cp 1 --tflops 200") == pytest.approx(2 * seconds("--cp 1"), rel=0.01)
    off_policy = "--cp 1 --steps-per-generation 2"
    assert 15 < seconds(f"{off_policy} --stock") / seconds(off_policy) < 18  # 16 samples share one prompt
    assert seconds("--tp 8 --node-bandwidth 30") > 2 * seconds("--tp 8") > 2 * seconds("--cp 1")
    assert seconds("--gpus 64 --cp 64 --network-bandwidth 1") > 2 * seconds("--gpus 64 --cp 64")
    assert seconds("--cp 8 --network-bandwidth 1") == seconds("--cp 8")
    assert seconds("--cp 8 --frames 2 --memory-bandwidth 50") > 2 * seconds("--cp 8 --frames 2")
    few, many = (seconds(f"--pp 4 --global-batch {n}") / seconds(f"--cp 4 --global-batch {n}") for n in (32, 3200))
    assert few > 3 > 1.5 > many


@pytest.mark.parametrize(
    "arguments",
    [
        "--trainer fsdp2",
        "--trainer trl --train-tower",
        "--trainer fsdp2 --lora-rank 4",
        "--trainer trl --lora-rank 4 --train-tower",
        "--model Qwen3.5-2B --lora-rank 4",
    ],
)
def test_the_planned_parameters_are_trained(arguments):
    run, layout = shallow(f"--model 2B --cp 2 {arguments}", 4 if "3.5" in arguments else 1)
    with prepared(run, layout) as (_, optimizer):
        assert fsdp2_trained(run) == sum(p.numel() for p in optimizer.param_groups[0]["params"] if p.ndim > 1)
