"""Where a module's weights are kept between calls: under FSDP2, in this rank's shards."""

from typing import Any

from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

Place = tuple[nn.Module, str]


def parameter_groups(unit: FSDPModule) -> list[FSDPParamGroup]:
    state: Any = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_parameters() -> dict[Place, FSDPParam]:
    """Return FSDP2's record of each parameter in the process, since the unit that holds one may be any module above."""
    found: dict[Place, FSDPParam] = {}
    for unit in list(_module_state_mapping):
        groups = parameter_groups(unit) if isinstance(unit, FSDPModule) else []
        for parameter in (parameter for group in groups for parameter in group.fsdp_params):
            info = parameter._module_info
            tied = zip(info.shared_modules, info.shared_param_names, strict=True)
            found |= dict.fromkeys([(info.module, info.param_name), *tied], parameter)
    return found


def stored(tensor: Tensor, fsdp_parameter: FSDPParam | None) -> Tensor:
    """Return this rank's own values of a parameter or buffer, whether or not it is gathered now."""
    tensor = tensor if fsdp_parameter is None else fsdp_parameter.sharded_param
    return getattr(tensor, "_local_tensor", tensor).detach()
