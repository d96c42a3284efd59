"""A tiny Qwen2.5-VL."""

from dataclasses import replace

from megatron_dhp.families.qwen3_vl import tiny as qwen3_vl
from megatron_dhp.models.tiny import DECODER, TinyModel

_HIDDEN_SIZE = 128  # its heads together are exactly as wide
_DECODER = {
    **{key: value for key, value in DECODER.items() if key != "head_dim"},
    "model_type": "qwen2_5_vl_text",
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": 96,
    "bos_token_id": None,
    # The last pairs are the width's, and must turn enough in a small picture to show a mistake.
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]},
}
_GRID = {"patch_size": 14, "temporal_patch_size": 2}
_TOWER = {
    **_GRID,
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": _HIDDEN_SIZE,
    "spatial_merge_size": 2,
    "window_size": 56,
    "fullatt_block_indexes": [1],
    "tokens_per_second": 2,
}
_PIXELS = {**_GRID, "processor_class": "Qwen2_5_VLProcessor", "merge_size": 2, "min_pixels": 56 * 56}


def tiny_model(model_type: str) -> TinyModel:
    return replace(
        qwen3_vl.tiny_model(model_type),
        decoder=_DECODER,
        config={"architectures": ["Qwen2_5_VLForConditionalGeneration"], "vision_config": _TOWER},
        processor_files={
            "preprocessor_config.json": {
                **_PIXELS,
                "image_processor_type": "Qwen2VLImageProcessor",
                "max_pixels": 224 * 224,
            },
            "video_preprocessor_config.json": {
                **_PIXELS,
                "video_processor_type": "Qwen2VLVideoProcessor",
                "max_pixels": 140 * 140,
                "cap_pixels_per_frame": False,
                "do_sample_frames": True,
                "fps": 2,
                "min_frames": 4,
                "max_frames": 128,
            },
        },
    )
