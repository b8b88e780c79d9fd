"""`vlkernels plan`, as a user calls it."""

import json
import re
import shlex

import pytest
import torch
import transformers
from huggingface_hub import constants as hub
from PIL import Image

from instruments.planned_runs import planned_config
from instruments.reference_workload import config_8b
from tests.support.planned_commands import words_of
from tests.support.processes import ROOT
from vlkernels import load_video
from vlkernels.cli.main import main
from vlkernels.cli.workload import write_sample_video
from vlkernels.planner.model_lookup import find_model
from vlkernels.planner.trainers import TRAINERS

REFERENCE = "--model Qwen3-VL-8B --lora-rank 32 --frames 180 --resolution 1280x720 --max-pixels 501760"
CASE_A = f"{REFERENCE} --global-batch 32 --steps-per-generation 4 --engine-share 0.3"
QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288}
QWEN3 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960}


@pytest.fixture
def shown(capsys):
    def show(arguments):
        assert main(["plan", *shlex.split(arguments)]) == 0
        return capsys.readouterr().out

    return show


@pytest.fixture
def plan(shown):
    return lambda arguments: json.loads(shown(f"{arguments} --json"))


@pytest.fixture
def error(capsys):
    def refuse(arguments):
        assert main(["plan", *shlex.split(arguments), "--json"]) == 1
        out, err = capsys.readouterr()
        assert (out, len(err.splitlines())) == ("", 1)
        return err

    return refuse


def test_the_reference_workload(plan):
    report = plan(REFERENCE)
    assert (report["patches"], report["prompt_tokens"], report["fits"]) == (167_040, 42_610, True)
    for layout in report["layouts"]:
        assert layout["tp"] * layout["pp"] * layout["cp"] * layout["dp"] == 8
        assert sum(layout["parts_gib"].values()) == pytest.approx(layout["peak_gib"], abs=0.01)
        assert layout["peak_gib"] == layout["with_vlkernels"]["peak_gib"] < layout["stock"]["peak_gib"]


def test_those_that_fit_come_first_by_speed_and_the_others_by_size(plan):
    report = plan(f"{REFERENCE} --gpu-memory 24")
    fitting = [layout for layout in report["layouts"] if layout["peak_gib"] <= 24 * 0.9]
    others = report["layouts"][len(fitting) :]
    assert [layout["fits"] for layout in report["layouts"]] == [True] * len(fitting) + [False] * len(others)
    for layouts, key in ((fitting, "estimated_iteration_seconds"), (others, "peak_gib")):
        assert len(layouts) > 1
        assert [layout[key] for layout in layouts] == sorted(layout[key] for layout in layouts)


def test_case_a_fails_stock_and_fits_with_vlkernels(plan, shown):
    stock = shown(f"{CASE_A} --stock --recompute selective --tp 2 --pp 2 --cp 1")
    assert re.search(r"Without vlkernels, 180 frames do not fit.*largest parts are decoder .*, pixels 61.2 GiB", stock)
    assert not plan(f"{CASE_A} --stock --recompute selective")["fits"]
    assert plan(CASE_A)["fits"]


@pytest.mark.parametrize("options", ["--cp 1", "--tp 2 --pp 2 --stock", "--trainer fsdp2 --cp 2 --gpu-memory 24"])
def test_the_most_frames_fit_and_one_more_pair_does_not(plan, options):
    most = plan(f"{REFERENCE} {options}")["layouts"][0]["most_frames"]
    assert [plan(f"{REFERENCE} {options} --frames {frames}")["fits"] for frames in (most, most + 2)] == [True, False]


def test_the_models_context_limits_the_frames(plan):
    most = plan(f"{REFERENCE} --cp 8")["layouts"][0]["most_frames"]
    notes = [" ".join(plan(f"{REFERENCE} --cp 8 --frames {frames}")["notes"]) for frames in (most, most + 2)]
    assert ["over the model's context" in note for note in notes] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "smallest"),
    [
        (f"{REFERENCE} --recompute none --gpu-memory 24", "--recompute full"),
        (f"{REFERENCE} --engine-share 0.85", "--engine-sleeps"),
        (f"{REFERENCE} --engine-share 0.85 --trainer fsdp2", "--engine-sleeps"),
        (f"{REFERENCE} --engine-share 0.95", "--engine-share"),
        ("--model 8B --gpus 2 --max-pixels 501760", "--offload"),
        (f"{REFERENCE} --gpus 1 --completion-tokens 16k", "--pack-samples"),
        ("--model 8B --lora-rank 8 --gpus 1 --gpu-memory 24 --frames 400", "--activation-budget"),
        ("--model 8B --lora-rank 8 --gpus 1 --gpu-memory 22 --frames 400 --max-pixels 360p", "--frames"),
        ("--model 8B --lora-rank 8 --gpus 1 --gpu-memory 24 --frames 400 --prompt-tokens 60k", "--frames"),
        ("--stock --model Qwen3-8B --lora-rank 8 --gpus 1 --gpu-memory 20 --prompt-tokens 32k", "--prompt-tokens"),
        (
            "--stock --model Qwen3-8B --lora-rank 8 --gpus 1 --prompt-tokens 9 --completion-tokens 99k",
            "--completion-tokens",
        ),
        ("--model 2B --lora-rank 8 --gpus 1 --gpu-memory 12 --images 200", "--images"),
        ("--model 32B --gpus 4 --trainer fsdp2", "--lora-rank"),
        ("--model 32B --gpus 1 --lora-rank 8 --gpu-memory 40", "--gpus"),
    ],
)
def test_every_suggested_change_fits(plan, arguments, smallest):
    report = plan(arguments)
    assert (report["fits"], report["layouts"][0]["fits"]) == (False, False)
    assert report["changes"][0].startswith(smallest)
    for change in report["changes"]:
        assert plan(f"{arguments} {change.partition(',')[0].replace(' with ', ' ')}")["fits"], change


def test_a_given_layout_is_explained_and_a_better_one_named(plan, shown):
    arguments = f"{REFERENCE} --gpu-memory 24 --pp 2"
    (layout,) = plan(arguments)["layouts"]
    assert (layout["tp"], layout["pp"], layout["cp"], layout["dp"]) == (1, 2, 1, 4)
    assert "# ms-swift on Megatron: " + plan(arguments)["changes"][0].removeprefix("use ") in shown(arguments[:-7])
    assert "Nothing fits. The smallest change that would: use TP" in shown(arguments)
    assert ["last resorts" in shown(words) for words in (arguments, arguments[:-7])] == [True, False]


def test_the_bar_is_in_proportion(plan, shown):
    parts = plan(f"{CASE_A} --cp 2")["layouts"][0]["stock"]["parts_gib"]
    bar = re.search(r"^stock +([A-Z|]+)$", shown(f"{CASE_A} --cp 2"), re.MULTILINE)[1]
    for name, size in parts.items():
        assert bar.count(name[0].upper()) == pytest.approx(60 * size / sum(parts.values()), abs=1)
    assert bar.index("|") == pytest.approx(60 * 72 / sum(parts.values()), abs=1)


def test_all_lists_every_layout(plan, shown):
    rows = [len(re.findall(r" (?:yes|no) +[A-Z]", shown(f"{REFERENCE} {flag}"))) for flag in ("", "--all")]
    assert rows == [8, len(plan(REFERENCE)["layouts"])]


def test_groups_stay_inside_a_node(plan):
    layouts = plan("--model 30B-A3B --gpus 16 --gpus-per-node 2")["layouts"]
    assert max(x["tp"] * x["all_to_all"] for x in layouts) == max(x["ep"] for x in layouts) == 2
    assert max(x["cp"] for x in layouts) == 16


def settings_of(script):
    return dict(re.findall(r"^(?:export |  --)(\w+)[= ](\"[^\"]+\"|\S+)", script, re.MULTILINE))


def test_the_swift_command_has_the_form_of_the_documented_script(plan):
    printed = settings_of(plan(f"{CASE_A} --engine-sleeps --tp 2 --cp 2")["commands"]["megatron"])
    documented = settings_of((ROOT / "examples" / "swift_grpo_180_frames.sh").read_text())
    chosen = {"max_length": "43008", "vllm_max_model_len": "43008", "vllm_tensor_parallel_size": "2"}
    chosen |= {"dataset": "train.jsonl", "reward_funcs": "vlkernels_answer", "lr": "1e-05", "beta": "0.04"}
    assert printed == documented | chosen


def test_the_swift_command_keeps_small_frames_and_long_clips_as_planned(plan):
    small, long = (
        settings_of(plan(f"--model 2B --cp 8 {video}")["commands"]["megatron"])
        for video in ("--resolution 320x180", "--frames 1000 --max-pixels 501760")
    )
    assert small["VIDEO_MIN_TOKEN_NUM"] == "1"
    assert int(long["MODEL_SEQ_LEN"]) * 0.9 >= 500 * int(long["VIDEO_MAX_TOKEN_NUM"])


def test_trl_stands_in_for_a_loop_of_ones_own(plan):
    arguments = "--model 8B --gpus 16 --train-tower --offload --group 8 --max-pixels 501760 --dataset 'my clips'"
    own, trl = (plan(f"{arguments} --trainer {name}") for name in ("fsdp2", "trl"))
    assert (list(own["commands"]), list(trl["commands"])) == (["fsdp2", "megatron"], ["trl"])
    assert own["commands"]["fsdp2"] == (command := trl["commands"]["trl"])
    assert "--nnodes 2" in command
    assert "--dataset_name 'my clips'" in command
    assert settings_of(command)["cp_size"] == str(trl["layouts"][0]["cp"])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_command_needs_no_checkout_and_carries_the_budget(plan, trainer):
    arguments = f"{REFERENCE} --trainer {trainer} {'--cp 4' if TRAINERS[trainer].has_cp else '--ddp'} --frames 32"
    for flag, exported in (("--activation-budget 30.5", ["30.5GiB"]), ("--recompute none", ["off"]), ("", [])):
        command = plan(f"{arguments} {flag} --gpu-memory 141")["commands"][trainer]
        assert re.findall(r"VLKERNELS_ACTIVATION_BUDGET=(\S+)", command) == exported
        assert "reward" in " ".join(words_of(command))
        assert not re.search(r"examples/|\.py\b", command)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_command_has_the_learning_rate_and_the_kl_term(plan, trainer):
    for flags, rate, beta in (("--lora-rank 8 --beta 0.02", 1e-5, 0.02), ("--beta 0", 1e-6, 0)):
        for given, wanted in (("", rate), ("--learning-rate 3e-6", 3e-6)):
            command = plan(f"--model 2B --cp 1 --trainer {trainer} {flags} {given}")["commands"][trainer]
            assert [float(one) for one in re.findall(r"(?:--lr |--learning_rate |\.lr=)(\S+)", command)] == [wanted]
            assert sum(map(float, re.findall(r"(?:--beta |kl_loss_coef=)(\S+)", command))) == beta


def test_the_answer_comes_first_and_each_column_is_explained(plan, shown):
    best, text = plan(f"{REFERENCE} --trainer trl")["layouts"][0], shown(f"{REFERENCE} --trainer trl")
    first, second = text.splitlines()[:2]
    assert first.startswith(f"It fits. Use {'DDP' if best['ddp'] else 'FSDP2'} CP{best['cp']} DP{best['dp']}")
    assert f"an estimated {best['estimated_iteration_seconds']:.1f} s: video 0.0 + prefill" in second
    assert sum(best["iteration_parts_seconds"].values()) == pytest.approx(best["estimated_iteration_seconds"], abs=0.01)
    explained = " ".join(line[:12] for line in text.partition("Times are estimates")[0].split("\n\n")[-1].splitlines())
    header = next(line for line in text.splitlines() if line.startswith("Weights CP"))
    assert {word for word in header.split() if word[0].isupper() and word not in explained} == {"GiB", "Fits"}
    assert shown(f"{REFERENCE} --gpu-memory 4").startswith("Nothing fits.")


@pytest.mark.parametrize("trainer", ["trl", "swift-rlhf"])
def test_ddp_is_offered_where_the_model_fits(plan, trainer):
    def fitting(flags):
        return {one["ddp"] for one in plan(f"{REFERENCE} --trainer {trainer} {flags}")["layouts"] if one["fits"]}

    assert (fitting(""), fitting("--model 32B --gpu-memory 64")) == ({True, False}, {False})
    ddp, fsdp = (plan(f"{REFERENCE} --trainer {trainer} --cp 1 {flag}") for flag in ("--ddp", ""))
    assert ["--fsdp" in report["commands"][trainer] for report in (ddp, fsdp)] == [False, True]
    assert ddp["layouts"][0]["parts_gib"]["weights"] > 2 * ddp["parameters"] / 2**30


def parts_of(report):
    return report["layouts"][0]["iteration_parts_seconds"]


def test_a_kl_term_costs_a_pass_and_in_full_tuning_a_model(plan):
    arguments = "--model 8B --trainer trl --cp 1 --frames 64 --activation-budget off"
    without, with_kl = (plan(f"{arguments} --beta {beta}") for beta in (0, 0.04))
    added = parts_of(with_kl)["update"] - parts_of(without)["update"]
    assert 0.6 < added / parts_of(without)["prefill"] < 1.2  # the completions come on top, and the tower does not
    weights = [report["layouts"][0]["parts_gib"]["weights"] for report in (with_kl, without)]
    assert weights[0] - weights[1] == pytest.approx(2 * without["parameters"] / 8 / 2**30, abs=0.01)


def test_questions_share_their_video(plan):
    arguments = f"{REFERENCE} --trainer trl --cp 1 --global-batch 512"
    apart, together = (plan(f"{arguments} --prompts-per-video {count}") for count in (1, 4))
    assert parts_of(apart)["prefill"] == pytest.approx(4 * parts_of(together)["prefill"], rel=0.02)
    assert [report["layouts"][0]["keeps_prompts"] for report in (apart, together)] == [False, True]
    assert settings_of(together["commands"]["trl"])["prompts_per_video"] == "4"


def test_who_decodes_the_videos_and_who_samples(plan):
    def parts(flags):
        return parts_of(plan(f"{REFERENCE} {flags}"))

    assert parts("--cp 4")["video"] == 4 * parts("--cp 1")["video"] == parts("--cp 1 --stock")["video"] / 4 == 6
    assert parts("--trainer trl --cp 1")["video"] == 0
    assert sum(parts("--trainer trl --cp 1 --decoding-fps 27").values()) == pytest.approx(100, abs=0.01)
    ours, engine = (parts(f"--trainer trl --cp 1 {flag}")["sampling"] for flag in ("", "--engine-share 0.4"))
    assert engine > 3 * ours  # it reads the prompt's keys for each sample
    assert parts("--trainer trl --cp 8")["sampling"] == ours
    crowded = parts("--trainer trl --cp 1 --model 32B --gpu-memory 60")  # the weights are gathered for each token
    assert crowded["sampling"] > 3 * parts("--trainer trl --cp 1 --model 32B --gpu-memory 141")["sampling"]


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3"}, 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.25),
        ({"quant_method": "quark"}, None),
    ],
)
def test_a_quantised_checkpoint(plan, tmp_path, quantization, bits):
    folder, arguments = saved(tmp_path, QWEN3 | {"quantization_config": quantization}), "--prompt-tokens 4k --cp 1"
    for flags, is_kept in (("--trainer trl --lora-rank 8 --ddp", bits), ("--trainer trl", False), ("", False)):
        plain, report = (plan(f"--model {name} {arguments} {flags}") for name in ("Qwen3-8B", folder))
        weights = [one["layouts"][0]["parts_gib"]["weights"] for one in (plain, report)]
        saving = find_model("Qwen3-8B").layers_parameters * (2 - bits / 8) / 2**30 if is_kept else 0
        assert weights[0] - weights[1] == pytest.approx(saving, abs=0.01)
        assert quantization["quant_method"] in report["notes"][0]
        assert ("planned in bf16" in report["notes"][0]) == (not is_kept)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "Gemma3", "Qwen2Moe"])
def test_a_generic_model_is_planned_from_its_config(plan, error, tmp_path, kind):
    config = getattr(transformers, f"{kind}Config")()
    text = config.get_text_config()
    text.num_hidden_layers, text.layer_types = 2, ["full_attention"] * 2
    with torch.device("meta"):
        decoder = transformers.AutoModelForCausalLM.from_config(text)
    arguments = f"--model {saved(tmp_path, config.to_dict())} --lora-rank 8"
    report = plan(f"{arguments} --prompt-tokens 1k")
    assert report["parameters"] == sum(weight.numel() for weight in decoder.parameters() if weight.ndim > 1)
    assert (report["trainer"], report["fits"], "generic model" in report["notes"][0]) == ("trl", True, True)
    assert ("cannot know its vision tower" in " ".join(report["notes"])) == (kind == "Gemma3")
    assert ("cannot know how many tokens" if kind == "Gemma3" else "takes no video") in error(arguments)
    assert "only under Transformers" in error(f"{arguments} --prompt-tokens 1k --trainer megatron")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None, "vocab_size": None}, "add hidden_size, vocab_size"),
        ({"kv_lora_rank": 512}, "cannot size latent attention"),
        ({"layer_types": ["mamba"]}, "cannot size other layers"),
        ({"quantization_config": "fp8"}, "quantization_config must be a JSON object"),
    ],
)
def test_what_cannot_be_known_of_a_generic_model_is_named(error, tmp_path, changes, message):
    assert message in error(f"--model {saved(tmp_path, QWEN3 | {'model_type': 'other'} | changes)} --prompt-tokens 9")


def test_the_default_budget_spends_spare_memory_and_leaves_the_need_as_it_is(plan, shown):
    arguments = f"{REFERENCE} --trainer trl --cp 4"
    off, default = (plan(f"{arguments} {flag}")["layouts"][0] for flag in ("--activation-budget off", ""))
    budget = default["activation_budget"]
    assert (off["activation_budget"], default["stock"]) == (None, None)
    assert off["peak_gib"] == default["peak_gib"] < budget["peak_gib"] < 72
    assert default["estimated_step_seconds"] < 0.8 * off["estimated_step_seconds"]
    given = plan(f"{arguments} --activation-budget {budget['gib']}")["layouts"][0]
    assert (given["activation_budget"], given["peak_gib"]) == (budget, budget["peak_gib"])
    assert f"checkpoints {budget['layers_recomputed']} of 36 layers" in shown(arguments)


@pytest.mark.parametrize("trainer", ["trl", "megatron"])
def test_a_budget_that_cannot_be_met_names_the_least_that_can(plan, shown, trainer):
    arguments = f"{REFERENCE} --trainer {trainer} --gpus 1 --activation-budget 1"
    least = re.search(r"do not fit the budget: a pack needs (\S+)\.", shown(arguments))[1]
    (change,) = (change for change in plan(arguments)["changes"] if change.startswith("--activation-budget"))
    assert plan(f"{arguments} {change}")["fits"]
    assert not plan(f"{arguments} --activation-budget {float(least.removesuffix('GiB')) - 0.1:.1f}")["fits"]
    assert plan(f"{arguments} --activation-budget {least}")["layouts"][0]["activation_budget"]["layers_offloaded"] > 30


def test_stocks_step_time_stands_beside_ours(plan, shown):
    ours, stock = (plan(f"{REFERENCE} --cp 1 {flag}")["layouts"][0] for flag in ("", "--stock"))
    seconds = [layout["estimated_step_seconds"] for layout in (ours, ours["stock"], stock)]
    assert 16 * seconds[0] < seconds[1] == seconds[2]
    assert f"it would take {stock['estimated_iteration_seconds']:.1f} s" in shown(f"{REFERENCE} --cp 1")


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ("--trainer fsdp2 --pack-samples 4", "--pack-samples does nothing with --trainer fsdp2"),
        ("--trainer trl --pack-samples 4", "--pack-samples does nothing with --trainer trl"),
        ("--stock --pack-samples 4", "--pack-samples does nothing with --stock"),
        ("--stock --activation-budget 30", "--activation-budget does nothing"),
        ("--activation-budget 30 --recompute none", "--recompute does nothing"),
        ("--prompts-per-video 4", "--prompts-per-video does nothing"),
        ("--turn-tokens 0", "--turn-tokens does nothing"),
        ("--turn-images 1", "--turn-images does nothing"),
        ("--prompt-tokens 4k --text-tokens 9", "--text-tokens does nothing"),
    ],
)
def test_a_flag_that_does_nothing_says_so(plan, arguments, note):
    with_flag, without = (plan(f"--model 2B --cp 1 {words}") for words in (arguments, arguments.rpartition("--")[0]))
    assert [[note in line for line in report["notes"]].count(True) for report in (with_flag, without)] == [1, 0]
    assert with_flag["layouts"][0]["parts_gib"] == without["layouts"][0]["parts_gib"]
    assert with_flag["commands"].get(with_flag["trainer"]) == without["commands"].get(without["trainer"])


def test_verl_caps_its_packs_and_overrules_two_defaults(plan):
    arguments = "--model 2B --trainer verl --cp 1 --pack-samples 4 --max-pixels 501760"
    report = plan(arguments)
    assert report["layouts"][0]["pack_tokens"] == 42_610 + 4 * 124
    assert "export VLKERNELS_PACK_SAMPLES=4" in report["commands"]["verl"]
    tower, engine = report["notes"]
    assert "cannot freeze the tower" in tower
    explicit = plan(f"{arguments} --train-tower {engine[engine.index('--') : -1]}")
    assert explicit == report | {"notes": []}


@pytest.mark.parametrize(
    ("arguments", "frames"),
    [
        ("--duration 90", 180),
        ("--duration 1:30 --fps 0,5", 45),
        ("--duration '1m 30s' --fps 1", 90),
        ("--duration 0:10:00", 1200),
        ("--duration 1.5h --frames 64", 64),
        ("--duration 0.1s", 1),
    ],
)
def test_a_duration_at_a_rate_gives_the_frames(plan, arguments, frames):
    assert plan(f"--model 2B --cp 8 {arguments}")["frames"] == frames


def test_a_rate_takes_the_frames_that_load_video_does(plan, tmp_path):
    path = write_sample_video(tmp_path / "clip.mp4", 30)
    for rate in (0.3, 1, 5):
        report = plan(f"--model 2B --cp 1 --video {path} --fps {rate}")
        assert report["frames"] == len(load_video(path, sample_fps=rate).frames)
        assert settings_of(report["commands"]["megatron"])["FPS"] == str(rate)
        assert settings_of(report["commands"]["fsdp2"])["sample_fps"] == str(rate)


def test_images_and_turns_are_counted(plan):
    arguments = "--model 2B --cp 1 --group 4 --resolution 640x480 --images 3"
    alone, beside, video = (plan(f"{arguments} {more}") for more in ("", "--frames 8", "--frames 8 --images 0"))
    assert (alone["frames"], alone["patches"], alone["prompt_tokens"]) == (0, 3 * 1200, 50 + 3 * 302)
    assert beside["prompt_tokens"] == video["prompt_tokens"] + 3 * 302
    turns = plan(f"{arguments} --turns 5 --turn-tokens 20 --turn-images 2")
    tail = 5 * 124 + 4 * (20 + 2 * 302)
    assert (turns["sample_tokens"], turns["layouts"][0]["pack_tokens"]) == (956 + tail, 956 + 4 * tail)
    assert settings_of(turns["commands"]["megatron"])["max_turns"] == "5"
    assert "rollout_func" in plan(f"{arguments} --turns 5 --trainer trl")["notes"][0]


def test_qwen3_5_is_planned_for_trl_by_any_of_its_names(plan, tmp_path):
    planned_config(find_model("Qwen3.5-9B")).save_pretrained(tmp_path)
    first, *others = (plan(f"--model {name}") for name in ("Qwen/Qwen3.5-9B", "qwen3_5-9b-instruct", tmp_path))
    assert (first["trainer"], others[0]["model"]) == ("trl", "Qwen/Qwen3.5-9B")
    assert all(other["layouts"] == first["layouts"] for other in others)


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.5-35B-A3B", "Qwen2.5-VL-7B", "Qwen2.5-7B --prompt-tokens 4k"])
def test_each_family_is_planned_for_megatron(plan, name):
    report = plan(f"--model {name} --trainer megatron --beta 0 --cp 1 --ep 1 --gpu-memory 1000")
    assert report["layouts"][0]["parts_gib"]["weights"] == pytest.approx(2 * report["parameters"] / 2**30, abs=0.01)
    assert ("cap_pixels_per_frame" in report["commands"]["megatron"]) == ("3.5" in name)


def test_an_engine_share_that_is_too_small_is_named_with_one_that_is_enough(plan):
    (note,) = plan(f"{REFERENCE} --engine-share 0.03")["notes"]
    assert plan(f"{REFERENCE} --engine-share {note.split()[-1].rstrip('.')}")["engine"]["tp"] == 8


@pytest.mark.parametrize(
    "typed",
    [
        "--model qwen3-vl-8b-instruct --gpu-memory 80GB --resolution 720p",
        "--model Qwen/Qwen3-VL-8B-Instruct --gpu-memory '81920 MiB' --max-pixels 490k",
        "--model 8b --margin 10% --max-pixels 501,760 --resolution 1280X720 --trainer Megatron",
    ],
)
def test_values_as_people_type_them(plan, typed):
    assert plan(f"{REFERENCE} --cp 2 {typed}") == plan(f"{REFERENCE} --cp 2")


def test_prompt_tokens_are_text_or_with_frames_a_video(plan):
    text, video = (plan(f"--model 8B --cp 2 --prompt-tokens {size}") for size in ("32k", "42610 --frames 180"))
    assert (text["prompt_tokens"], text["patches"], text["layouts"][0]["most_frames"]) == (32_768, 0, None)
    assert (video["prompt_tokens"], video["patches"]) == (42_610, 167_040)


def test_a_video_gives_its_size_and_no_more_frames_than_it_has(plan, tmp_path):
    for number in range(3):
        Image.new("RGB", (64, 96)).save(tmp_path / f"{number}.png")
    for path in (tmp_path, write_sample_video(tmp_path / "clip.mp4", 30)):
        report, frames = plan(f"--model 2B --cp 1 --video {path}"), load_video(path).frames
        assert (report["frames"], 3, report["frame_height"], report["frame_width"]) == frames.shape
        assert settings_of(report["commands"]["fsdp2"])["frames"] == str(len(frames))
    assert report["prompt_tokens"] == plan("--model 2B --cp 1 --frames 30 --resolution 288x160")["prompt_tokens"]


def test_a_text_model_from_the_hubs_cache_is_planned_with_its_prompt_shared(plan, tmp_path, monkeypatch):
    folder, commit = tmp_path / "models--someone--text", "0" * 40
    for path, content in (("refs/main", commit), (f"snapshots/{commit}/config.json", json.dumps(QWEN3))):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(content)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    cached, built_in = (plan(f"--model {name} --prompt-tokens 4k") for name in ("someone/text", "qwen3-8b"))
    assert cached["layouts"] == built_in["layouts"]
    assert "--model someone/text" in cached["commands"]["megatron"]
    assert "plugin" in cached["commands"]["megatron"]
    packed, stock = (plan(f"--model qwen3-8b --prompt-tokens 16k --tp 2 {flag}") for flag in ("", "--stock"))
    assert (packed["vlkernels"], stock["vlkernels"], "plugin" in stock["commands"]["megatron"]) == (True, False, False)
    assert stock["layouts"][0]["estimated_step_seconds"] > 10 * packed["layouts"][0]["estimated_step_seconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model llama", "unknown model llama; pass one of Qwen3-VL-2B, Qwen3-VL-4B, Qwen3-VL-8B, Qwen3-VL-32B"),
        ("--model nobody/nothing", "the hub gave no config.json"),
        ("--model nowhere/config.json", "cannot read nowhere/config.json"),
        ("--model 8B --tp 3", "--tp 3 does not divide the 32 attention heads; use one of 1, 2, 4, 8"),
        ("--model 30B-A3B --tp 8", "--tp 8 does not divide the 4 key-value heads"),
        ("--model 8B --pp 8", "--pp 8 does not divide the 36 layers"),
        ("--model 8B --gpus 72 --pp 18", "2 layers, fewer than the 3 DeepStack levels"),
        ("--model 30B-A3B --gpus 6 --ep 6", "--ep 6 does not divide the 128 experts"),
        ("--model 30B-A3B --pp 2 --ep 8", "--ep 8 does not divide the 4 GPUs of a pipeline stage"),
        ("--model 30B-A3B --gpus 16 --ep 16", "--ep 16 does not divide the 8 GPUs of a node"),
        ("--model 8B --gpus-per-node 2 --tp 4", "--tp 4 does not divide the 2 GPUs of a node"),
        ("--model 8B --ep 2", "has none"),
        ("--model 8B --tp 4 --cp 4", "is 16, which does not divide the 8 GPUs"),
        ("--model 8B --gpus 12", "nodes of 8 GPUs do not divide --gpus 12"),
        ("--model 8B --trainer fsdp2 --tp 2", "FSDP2 has only CP and DP"),
        ("--model 8B --global-batch 32 --cp 1", "whole groups of 16 for each of 8 DP ranks"),
        ("--model 8B --trainer fsdp2 --recompute none --offload", "--offload needs --recompute full"),
        ("--model 8B --trainer 'swift rlhf' --cp 2", "has no CP"),
        ("--model 8B --trainer swift-rlhf --offload", "no flag for --offload"),
        ("--model 8B --lora-rank 8 --ddp", "--ddp is for --trainer trl and swift-rlhf"),
        ("--model 8B --trainer trl --ddp", "DDP is planned only for LoRA"),
        ("--model 8B --trainer trl --cp 1 --prompts-per-video 4 --global-batch 128", "a multiple of 512"),
        ("--model Qwen3.5-9B --trainer ms-swift --gpus 32 --tp 2 --cp 16", "the 16 recurrent key heads"),
        ("--model 8B --trainer swift-rlhf --recompute none", "checkpoints every layer under FSDP2"),
        ("--model 8B --learning-rate 0", "would train nothing"),
        ("--model 8B --trainer verl --global-batch 24", "make --global-batch a multiple of 16"),
        ("--model 8B --trainer trl --global-batch 16 --gpus 32 --cp 32", "a multiple of 32"),
        ("--model 8B --trainer trl --stock --cp 2", "no CP without vlkernels"),
        ("--model 8B --video clip.mp4 --duration 9", "leave out --duration"),
        ("--model 8B --duration 99h", "over 100,000 frames"),
        ("--model 8B --prompt-tokens 4k --images 2", "leave out --images"),
        ("--model Qwen3-8B --images 2", "takes no video"),
        ("--model 8B --engine-sleeps", "pass --engine-share"),
        ("--model Qwen3-8B --frames 8", "takes no video; pass --prompt-tokens"),
        ("--model Qwen3-8B --prompt-tokens 8 --train-tower", "no vision tower"),
        ("--model 8B --prompt-tokens 100 --frames 180", "180 frames take at least 940 tokens"),
        ("--model 8B --resolution 30000x40", "200 times"),
        ("--model 8B --video missing.mp4", "missing.mp4"),
        (f"--model 8B --video {__file__}", "not a video"),
    ],
)
def test_one_clear_message(error, arguments, message):
    assert message in error(arguments)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config: config["text_config"].pop("hidden_size"), "text_config.hidden_size is missing"),
        (lambda config: config["text_config"].update(num_hidden_layers="36"), 'num_hidden_layers is "36"'),
        (lambda config: config["text_config"].update(num_key_value_heads=5), "num_key_value_heads is 5"),
        (lambda config: config["vision_config"].update(depth=-1), "vision_config.depth is -1"),
        (lambda config: config.update(vision_config=[]), "vision_config must be a JSON object"),
        (lambda config: config.update(model_type=3), "model_type is 3"),
    ],
)
def test_a_damaged_config_names_the_file_and_the_field(error, tmp_path, damage, message):
    config, file = config_8b().to_dict(), tmp_path / "config.json"
    damage(config)
    file.write_text(json.dumps(config))
    assert re.search(f"{re.escape(str(file))}: .*{message}", error(f"--model {file}"))
    file.write_text(json.dumps(config)[:99])
    assert f"{file} is not JSON" in error(f"--model {tmp_path}")


@pytest.mark.parametrize(
    "argument",
    [
        "--gpus 0",
        "--gpus 1.5",
        "--gpu-memory nan",
        "--engine-share 30",
        "--resolution 0x9",
        "--tflops 0",
        "--beta -1",
        *("--duration 1h30", "--duration 1:75", "--duration 0", "--duration 3days", "--activation-budget 30000000000"),
    ],
)
def test_bad_values(argument, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--model", "8B", *argument.split()])
    assert f"argument {argument.split()[0]}: expected" in capsys.readouterr().err
