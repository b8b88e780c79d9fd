"""The tested releases of each framework and what it needs installed, for `doctor --host` and for start-up checks."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain

from vlkernels.frameworks import hooks
from vlkernels.frameworks.checking import EntryPoint, Hooks, OwnEnvironment, Package, Python, Requirement, Verdict
from vlkernels.frameworks.framework import Framework

MEGATRON = Framework("megatron-core", ("0.16", "0.19", "0.20", "0.21"))
BRIDGE = Framework("megatron-bridge", ("0.4", "0.6", "0.7", "0.8"))
MCORE_BRIDGE = Framework("mcore-bridge", ("1.6",))
TRL = Framework("trl", ("1.20",))
SWIFT = Framework("ms-swift", ("4.6",))
VERL = Framework("verl", ("0.9",))
TRINITY = Framework("trinity-rft", ("0.6",))
TRINITY_VERL = Framework("verl", ("0.8",))
SLIME = Framework("slime", ("0.3.0", "0.3.1"), source="THUDM/slime at v0.3.0, v0.3.1 or commit 624b824")
NEMO_RL = Framework("nemo-rl", ("0.6", "0.7"), source="NVIDIA-NeMo/RL at v0.7.0 or commit 7ea279a", source_only=True)
VLLM = Framework("vllm", ("0.33", "0.34", "0.35", "0.36"))
SGLANG = Framework("sglang", ("0.5.23", "1.0"))

ENGINE_PACKAGES = ("vllm", "msgspec")  # ms-swift needs these only for rollouts

_SLIME_FIX = "use slime's image, or pip install -e a checkout of THUDM/slime; the slime on PyPI is another project"
_NEMO_RL_FIX = (
    "in a clone of NVIDIA-NeMo/RL: git checkout --recurse-submodules v0.7.0, uv add PATH/TO/vlkernels, and then "
    "uv run --extra mcore vlkernels doctor --host nemo-rl"
)
_PYTHON = Python("3.12", "megatron-core 0.17 and later need it")
_TRANSFORMERS = Package(Framework("transformers"), "transformers", ">=5.5", "earlier releases lack the tuned models")
_TRANSFORMER_ENGINE = Package(
    Framework("transformer-engine"),
    "transformer_engine",
    fix='pip install --no-build-isolation --no-cache-dir "transformer-engine[pytorch,core_cu13]"',
    compiled="transformer_engine.pytorch",
)
_MEGATRON, _BRIDGE = Package(MEGATRON, "megatron.core"), Package(BRIDGE, "megatron.bridge")


def _fixed_by(fix: str, *packages: Package) -> list[Package]:
    return [replace(package, fix=fix) for package in packages]


_SWIFT_FIX = 'pip install ".[swift]" in the vlkernels checkout'
_SWIFT_ROLLOUT = _fixed_by(
    _SWIFT_FIX,
    Package(SWIFT, "swift"),
    Package(Framework("vllm"), "vllm", "==0.33.*", "later releases exclude the datasets that ms-swift needs"),
    Package(Framework("datasets"), "datasets", ">=4.7", "ms-swift imports its Json feature"),
    replace(_TRANSFORMERS, allowed=">=5.17", framework=Framework("transformers", ("5.17", "5.18", "5.19"))),
    Package(Framework("qwen-vl-utils"), "qwen_vl_utils", ">=0.0.14", "earlier releases size frames otherwise"),
    Package(Framework("msgspec"), "msgspec"),
)
_SWIFT_MEGATRON = _fixed_by(
    _SWIFT_FIX, Package(replace(MEGATRON, tested=("0.19",)), "megatron.core"), Package(MCORE_BRIDGE, "mcore_bridge")
)

REQUIREMENTS: dict[str, list[Requirement]] = {
    "transformers": [_TRANSFORMERS],
    "megatron": [_PYTHON, _MEGATRON],
    "megatron-bridge": [_PYTHON, _MEGATRON, _BRIDGE, _TRANSFORMER_ENGINE],
    "vllm": [Package(VLLM, "vllm"), EntryPoint("vllm.general_plugins")],
    "sglang": [Package(SGLANG, "sglang"), EntryPoint("sglang.srt.plugins")],
    "trl": [_TRANSFORMERS, Package(TRL, "trl"), Hooks(TRL, hooks.TRL_HOOKS)],
    "swift": [_PYTHON, *_SWIFT_ROLLOUT, *_SWIFT_MEGATRON, _TRANSFORMER_ENGINE],
    "swift-rlhf": [*_SWIFT_ROLLOUT],
    "swift-rollout": [*_SWIFT_ROLLOUT],
    "verl": [
        Package(VERL, "verl"),
        _TRANSFORMERS,
        EntryPoint("verl.plugins"),
        OwnEnvironment(
            "uv launch",
            "VERL_USE_UV",
            "verl's example scripts launch through `uv run --frozen`, in an environment that lacks vlkernels, where "
            "VLKERNELS_ENABLE does nothing",
            "Set VERL_USE_UV=0 to launch in this one, or run `uv add PATH/TO/vlkernels` in verl's checkout.",
        ),
        Hooks(VERL, tuple(chain(*hooks.VERL_HOOKS.values())), 'pip install "verl[verl-core]==0.9.*"'),
    ],
    "trinity": [
        Package(TRINITY, "trinity"),
        Package(TRINITY_VERL, "verl", ">=0.8", "with earlier releases Trinity-RFT runs workers of its own"),
        _TRANSFORMERS,
        Hooks(TRINITY, hooks.TRINITY_HOOKS),
        Hooks(TRINITY_VERL, hooks.VERL_ENGINE_HOOKS),
    ],
    "slime": [
        _TRANSFORMERS,
        *_fixed_by(_SLIME_FIX, _MEGATRON),
        _TRANSFORMER_ENGINE,
        Package(SLIME, "slime.backends", fix=_SLIME_FIX),
        Hooks(SLIME, hooks.SLIME_ACTOR_HOOKS + hooks.SLIME_ROLLOUT_HOOKS, _SLIME_FIX),
    ],
    "nemo-rl": [
        _TRANSFORMERS,
        *_fixed_by(_NEMO_RL_FIX, _MEGATRON, _BRIDGE),
        _TRANSFORMER_ENGINE,
        Package(NEMO_RL, "nemo_rl.models", fix=_NEMO_RL_FIX),
        Hooks(NEMO_RL, hooks.NEMO_RL_DRIVER_HOOKS + hooks.NEMO_RL_WORKER_HOOKS, _NEMO_RL_FIX),
    ],
}
FRAMEWORKS = tuple(sorted(REQUIREMENTS))


def check_requirements(framework: str, load: bool = False) -> list[Verdict]:
    """Check the installed metadata. With `load`, also import compiled packages and hooks, which takes seconds."""
    return [requirement.check(load) for requirement in REQUIREMENTS[framework]]


def describe_faults(framework: str, checks: Iterable[Verdict]) -> str:
    """Return one message with every fault and then each fix once, or an empty one if there is no fault."""
    if not (failed := [check for check in checks if check.failed]):
        return ""
    faults = "".join(f"\n  {check.fault}" for check in failed)
    fixes = "".join(f"\n  {fix}" for fix in dict.fromkeys(check.fix for check in failed))
    return f"this environment cannot run {framework}:{faults}\nThe fix, in this order:{fixes}"


def require_packages(framework: str, optional: Collection[str] = ()) -> None:
    """Raise an ImportError that describes the faults, if any. The `optional` packages may be missing, but not unfit."""
    checks = check_requirements(framework)
    if any(check.failed and not (check.status == "missing" and check.name in optional) for check in checks):
        raise ImportError(f"vlkernels: {describe_faults(framework, checks)}")
