#!/usr/bin/env bash
# Qwen3-VL on 1, 2, 4 or 8 nodes of 8 Ascend 910B NPUs. Run it on every node:
#   NODES=8 NODE_RANK=0 MASTER_ADDR=first-node scripts/examples/ascend-910b.sh MANIFEST OUTPUT_DIR [FLAGS...]
# docs/ascend.md lists the software that it needs.
# pretrain_vlm.py imports MindSpeed's adaptor itself. Leave MindSpeed's own context-parallel options off.
set -eo pipefail
usage="usage: $0 MANIFEST OUTPUT_DIR [FLAGS...]"
manifest=${1:?$usage} output=${2:?$usage}
shift 2

cann=${CANN_ENV:-/usr/local/Ascend/cann/set_env.sh}
if [[ -f $cann ]]; then source "$cann"; fi

export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron checks it on NPUs too
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True  # no two micro-batches have the same size
# In MB. Every communicator takes twice this; DHP adds two at start-up and none afterwards.
export HCCL_BUFFSIZE=${HCCL_BUFFSIZE:-200}
# In seconds. Ranks meet their peers at different times while operators compile.
export HCCL_CONNECT_TIMEOUT=${HCCL_CONNECT_TIMEOUT:-1800}

nodes=${NODES:-1}
exec torchrun --nnodes "$nodes" --node-rank "${NODE_RANK:-0}" --nproc-per-node 8 \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" -m -- megatron_dhp.pretrain_vlm \
    --dhp-config "${RECIPE:-qwen3-vl-8b}" --dhp-config "cluster-$((8 * nodes))" --dhp-config ascend-910b \
    --data-path "$manifest" --save "$output" --load "$output" --dhp-step-log "$output/steps.jsonl" "$@"
