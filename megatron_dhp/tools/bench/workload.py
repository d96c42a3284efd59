"""The generated model and clips that the bench trains."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

from megatron_dhp.demo.clips import write_demo_data
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.files import load_json
from megatron_dhp.outputs import OWN_FILE, write_output

# Of every 64 samples. The clips' durations are the quantiles of a log-normal distribution, from 1 to 64 seconds.
_TEXTS, _IMAGES, _CLIPS = 6, 10, 48
_MEDIAN_SECONDS, _SIGMA = 8.0, 0.9


@dataclass(frozen=True, kw_only=True)
class BenchSize:
    """The sizes of the model and the clips that suit one kind of device."""

    language: dict[str, int]  # keys of the checkpoint's config
    vision: dict[str, int]
    clip_sizes: tuple[tuple[int, int], ...]
    samples_per_batch: int
    flags: tuple[str, ...]

    def write_model(self, folder: Path) -> Path:
        write_tiny_model(folder, tied_embeddings=True)
        config = load_json(folder / "config.json")
        config["text_config"] |= self.language
        config["vision_config"] |= {**self.vision, "out_hidden_size": self.language["hidden_size"]}
        eighth = self.language["head_dim"] // 8
        config["text_config"]["rope_parameters"]["mrope_section"] = [2 * eighth, eighth, eighth]
        videos = load_json(folder / "video_preprocessor_config.json")
        videos["size"]["longest_edge"] = videos["max_frames"] * max(map(math.prod, self.clip_sizes))
        for name, document in (("config.json", config), ("video_preprocessor_config.json", videos)):
            with write_output(folder / name, OWN_FILE) as file:
                file.write(json.dumps(document, indent=2) + "\n")
        return folder

    def write_data(self, folder: Path, samples: int) -> Path:
        spread = NormalDist(math.log(_MEDIAN_SECONDS), _SIGMA)
        seconds = [math.exp(spread.inv_cdf((number + 0.5) / _CLIPS)) for number in range(_CLIPS)]
        mix = [*[("text", 0, 0)] * _TEXTS, *[("image", 0, 0)] * _IMAGES, *(("video", s, s) for s in seconds)]
        return write_demo_data(folder, samples, mix=mix, clip_sizes=self.clip_sizes)


ON_CPU = BenchSize(
    language={
        **{"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "head_dim": 32},
        "vocab_size": 2560,  # the output layer then has a fifth of the layers' weights, as in Qwen3-VL-2B
    },
    vision={"hidden_size": 96, "intermediate_size": 384, "num_heads": 3},
    clip_sizes=((128, 128), (96, 160)),
    samples_per_batch=32,
    flags=("--dhp-cpu", "--num-workers", "1"),
)
ON_ACCELERATORS = BenchSize(
    language={
        **{"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    },
    vision={"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
    clip_sizes=((288, 288), (224, 384)),
    samples_per_batch=64,
    flags=("--bf16", "--num-workers", "4"),
)
