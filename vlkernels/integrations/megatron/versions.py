from vlkernels.integrations.hosts import Host

MEGATRON = Host("megatron-core", ("0.19", "0.21"))
BRIDGE = Host("megatron-bridge", ("0.6", "0.8"))
