#!/usr/bin/env bash
# GRPO for Qwen3-0.6B on GSM8K, on one machine. Run it where slime runs, with Rolltap installed.
# Its own arguments go on to slime.
set -euo pipefail
: "${SLIME_DIR:?Set SLIME_DIR to a checkout of slime}"
: "${MODEL_DIR:?Set MODEL_DIR to the folder of the Hugging Face model}"
: "${TRAIN_DATA_PATH:?Set TRAIN_DATA_PATH to a JSON Lines file with question and answer}"
: "${MODEL_TYPE:=qwen3-0.6B}" "${NUM_GPUS:=1}" "${SAVE_DIR:=$PWD/checkpoints}"
: "${CONFIG:=$(cd "$(dirname "$0")" && pwd)/config.yaml}"

# Rows that carry `metadata.payload` have `prompt`, and no label.
keys=(--input-key question --label-key answer)
if head -n 1 "$TRAIN_DATA_PATH" | grep -q '"payload"'; then keys=(--input-key prompt); fi

# slime's image installs only a part of Megatron as a package.
export PYTHONPATH=${MEGATRON_DIR:-$HOME/Megatron-LM}${PYTHONPATH:+:$PYTHONPATH}
source "$SLIME_DIR/scripts/models/$MODEL_TYPE.sh"
export CUDA_DEVICE_MAX_CONNECTIONS=1

exec python3 -m rolltap_trainers.slime "$SLIME_DIR/train.py" "${MODEL_ARGS[@]}" \
    --custom-generate-function-path rolltap_trainers.slime.generate \
    --custom-reward-post-process-path rolltap_trainers.slime.normalize_rewards \
    --custom-config-path "$CONFIG" --router-policy manual \
    --hf-checkpoint "$MODEL_DIR" --ref-load "$MODEL_DIR" \
    --load "$SAVE_DIR" --save "$SAVE_DIR" --save-interval 20 \
    --prompt-data "$TRAIN_DATA_PATH" "${keys[@]}" --rollout-shuffle \
    --num-rollout 100 --rollout-batch-size 32 --n-samples-per-prompt 8 --num-steps-per-rollout 1 \
    --rollout-max-response-len 2048 --sglang-context-length 8192 \
    --use-tis --custom-tis-function-path rolltap_trainers.slime.weigh_tokens \
    --advantage-estimator grpo --lr 1e-6 --lr-decay-style constant \
    --attention-dropout 0 --hidden-dropout 0 --use-dynamic-batch-size --max-tokens-per-gpu 8192 \
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \
    --colocate --actor-num-gpus-per-node "$NUM_GPUS" --num-gpus-per-node "$NUM_GPUS" \
    --rollout-num-gpus-per-engine 1 --sglang-mem-fraction-static 0.6 \
    "$@"
