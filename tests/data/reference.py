"""transformers' own processors as the oracle, on `messages` records."""

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModel, AutoProcessor
from transformers.video_utils import load_video


def parts_of(messages):
    return [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]


class Reference:
    def __init__(self, checkpoint):
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.config = AutoConfig.from_pretrained(checkpoint)
        with torch.device("meta"):
            self.model = AutoModel.from_config(self.config)

    def inputs(self, messages, root, **options):
        parts = parts_of(messages)
        images = [ImageOps.exif_transpose(Image.open(root / part["image"])) for part in parts if "image" in part]
        videos = [load_video(str(root / part["video"]), backend="pyav") for part in parts if "video" in part]
        if videos:
            options.update(videos=[frames for frames, _ in videos], video_metadata=[facts for _, facts in videos])
        text = self.processor.apply_chat_template(messages, tokenize=False)
        # Some releases of transformers leave these two markers around a video, whose frames have their own.
        if self.config.model_type != "qwen2_5_vl":
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        return self.processor(text=[text], images=images or None, return_tensors="pt", **options)

    def __call__(self, messages, root, **options):
        """Token ids, positions and pixel rows, the last in the order of the conversation."""
        parts, inputs = parts_of(messages), self.inputs(messages, root, **options)
        ids = inputs["input_ids"]
        if self.config.model_type == "internvl":
            return ids[0], torch.arange(ids.shape[1])[None], inputs.get("pixel_values")
        grids = {kind: inputs.get(f"{kind}_grid_thw") for kind in ("image", "video")}
        rates = {key: inputs[key] for key in ("second_per_grid_ts",) if key in inputs}
        positions, _ = self.model.get_rope_index(ids, inputs["mm_token_type_ids"], *grids.values(), **rates)
        rows = {
            kind: iter(inputs[key].split(grids[kind].prod(1).tolist()))
            for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos"))
            if key in inputs
        }
        pixels = [next(rows[part["type"]]) for part in parts if part["type"] != "text"]
        return ids[0], positions[:, 0], torch.cat(pixels) if pixels else None

    def check(self, corpus, index, messages, root, atol=0, **options):
        ids, positions, pixels = self(messages, root, **options)
        sample = corpus.sample(index)
        np.testing.assert_array_equal(sample.tokens, ids)
        np.testing.assert_array_equal(sample.positions, positions)

        features = np.isin(ids, [self.config.image_token_id, getattr(self.config, "video_token_id", -1)])
        covered = [token for frame in sample.frames for token in range(frame.start, frame.start + frame.tokens)]
        assert covered == np.flatnonzero(features).tolist()
        patches = 0 if pixels is None else len(pixels) * (1 if pixels.ndim == 2 else (pixels.shape[-1] // 14) ** 2)
        assert corpus.sizes([index]).tolist() == [[len(ids), features.sum(), patches]]
        if pixels is not None:
            decoded = corpus.decode(index, range(len(sample.frames)))
            assert [frame.shape for frame in decoded] == [(*frame.shape, 3) for frame in sample.frames]
            ours = [
                corpus.processor.normalize(torch.from_numpy(array)[None], torch.float32, frame.video)
                for array, frame in zip(decoded, sample.frames, strict=True)
            ]
            torch.testing.assert_close(torch.cat(ours), pixels, rtol=0, atol=atol)
