"""What `--help` prints: the flags that a fine-tune needs, out of some thousand. It needs no Megatron."""

USAGE = "torchrun --nproc-per-node N -m megatron_dhp.pretrain_vlm --dhp FLAGS..."
HELP = f"""usage: {USAGE}

Fine-tunes a Hugging Face checkpoint, vision-language or text. For example:
  --hf-model Qwen/Qwen3-VL-2B-Instruct --data-path train.parquet --bf16
  --epochs 2 --global-batch-size 64 --lr 1e-5 --save run --load run --export-hf tuned

the model:
  --hf-model NAME_OR_DIR        the checkpoint to start from
  --bf16                        train in bfloat16 (default: float32)
  --freeze-encoder              do not train the vision encoder
  --freeze-projector            do not train the projector
  --freeze-language-model       do not train the language model
  --lora-rank N                 freeze the model and train adapters of this rank
  --lora-alpha A                adapters count alpha / rank times (default: twice the rank)
  --lora-targets NAME...        modules to adapt, such as q_proj (default: all-linear)

the data:
  --data-path [WEIGHT] PATH...  JSON, JSONL, Parquet or Arrow files, or folders of them
  --split 99,1                  shares of it for training and validation (default: 100)
  --valid-data-path PATH...     validation data of its own
  --columns THEIRS=OURS,...     for columns with other names
  --prompt TEXT                 the question of rows that have only an answer
  --media-root DIR              where relative paths start (default: beside the data)
  --video-fps FPS               frames sampled for each second of video
  --video-max-frames N          most frames of a video
  --image-max-pixels N          Qwen: most pixels in an image
  --image-max-tiles N           InternVL, SmolVLM: most tiles of an image
  --seq-length N                the longest sample allowed; nothing is padded or cut
  --long-samples skip|thin      leave out longer ones, or thin their videos (default: stop)
  --bad-samples skip            leave out malformed ones (default: stop)

training:
  --epochs N                    passes over the data, such as 3 or 0.5
  --train-iters N               or else a number of steps
  --global-batch-size N         samples in a step, over all ranks; pairs under DPO
  --lr LR                       the peak learning rate
  --encoder-lr LR               the vision encoder's own
  --projector-lr LR             the projector's own
  --lr-warmup-fraction F        the share of the steps that warm up (default: none)
  --lr-decay-style STYLE        linear (default), cosine or constant, down to --min-lr
  --weight-decay W              (default: 0.01)
  --clip-grad NORM              (default: 1)
  --seed N                      for the order of the samples (default: 1234)
  --objective dpo               train on pairs of a chosen and a rejected answer
  --dpo-beta BETA               how firmly DPO holds the model to its start (default: 0.1)

results:
  --save DIR                    where checkpoints and the log go
  --load DIR                    resume; the same folder starts a job and resumes it
  --save-interval N             steps between checkpoints (default: 1000, and at the end)
  --eval-interval N             steps between validations (default: 1000, or each epoch)
  --keep-checkpoints N          keep only the latest N, and the best by validation loss
  --export-hf DIR               end by writing the model for transformers here
  --tensorboard-dir DIR         also log to TensorBoard
  --verbose                     show all of Megatron's output, in place of the log

speed and memory:
  --dhp                         plan each step's groups of ranks from its samples' lengths
  --use-distributed-optimizer   share the optimizer's state among the ranks
  --overlap-grad-reduce         reduce gradients during backward
  --recompute-encoder           keep no activations of the vision encoder
  --tensor-model-parallel-size N, --pipeline-model-parallel-size N,
  --expert-model-parallel-size N
                                split a model that one device cannot hold
  --dhp-config RECIPE           take flags from a YAML file or a shipped recipe

--help-all lists every flag, Megatron's too."""
