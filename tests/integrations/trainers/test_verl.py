"""verl loads the plugin through its entry point."""

import pytest

from tests.support.processes import run

UNDER_VERL = """
import sys, verl
assert "vlkernels.integrations.verl" in sys.modules and "megatron.bridge" not in sys.modules
import instruments.hosts.megatron_environment
from verl.models.mcore.bridge import AutoBridge
from verl.workers.engine import EngineRegistry
provider = AutoBridge.from_hf_pretrained(sys.argv[1]).to_megatron_provider(load_weights=False)
assert not hasattr(provider, "_vlkernels_chunk")  # only an engine that will share prompts patches its provider
print("engines of", EngineRegistry.new.__module__)
"""


@pytest.mark.parametrize(("switch", "printed"), [("1", "engines of vlkernels."), ("", "engines of verl.")])
def test_verl_loads_the_plugin_and_the_environment_switches_it_on(checkpoints, switch, printed):
    result = run("-c", UNDER_VERL, checkpoints / "dense", VLKERNELS_ENABLE=switch)
    assert printed in result.stdout, result.stderr


def test_a_bad_switch_stops_verl():
    result = run("-c", "import verl", VLKERNELS_ENABLE="perhaps")
    assert result.returncode and "VLKERNELS_ENABLE must be 1 or 0" in result.stderr
