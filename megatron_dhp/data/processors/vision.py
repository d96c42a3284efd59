"""The processor of the families that see: the text's, with a sampler for the media."""

from collections.abc import Sequence
from dataclasses import astuple

import torch

from megatron_dhp.data.conversation import Conversation, Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.base import Processor
from megatron_dhp.data.processors.pixels import PixelFormat, Shown, Size
from megatron_dhp.data.processors.sampler import MediaSampler, ProcessorConfigs
from megatron_dhp.data.processors.tokenizer import require_packages
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint


def require_vision_extra() -> None:
    require_packages(("transformers", "jinja2", "av", "PIL"), "images and videos", "vision")


class VisionProcessor(Processor):
    """A family sets `sampler_type` and the attributes of `Processor`."""

    sampler_type: type[MediaSampler]

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        require_vision_extra()
        if (configs := ProcessorConfigs.read(checkpoint)) is None:
            raise DHPError(
                f"{checkpoint.name} has no preprocessor_config.json: copy the processor's files from its base model"
            )
        self.sampler = self.sampler_type(checkpoint, configs, settings)
        self.sampling_settings = self.sampler.flags
        super().__init__(checkpoint, settings)

    def check_media(self, conversation: Conversation) -> None:
        super().check_media(conversation)
        for medium in conversation.media:
            followed = self.sampler.row_keys[medium.kind]
            if others := [key for key in medium.sampling.given() if key not in followed]:
                raise DHPError(
                    f'{self.name} cannot follow "{others[0]}" on its {medium.kind}s: remove it'
                    + (f", or use {', '.join(followed)}" if followed else "")
                )

    def show(self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None) -> list[Shown]:
        self.check_media(conversation)
        return [self.sampler.show(*each, frame_cap) for each in zip(conversation.media, infos, strict=True)]

    def frame_caps(self, conversation: Conversation, infos: Sequence[MediaInfo]) -> tuple[int, int]:
        """The lowest `frame_cap` to which the sample may be thinned, and the one at which it is whole."""
        videos = [each for each in zip(conversation.media, infos, strict=True) if each[0].kind == "video"]
        fewest = max((self.sampler.rate_of(medium).fewest for medium, _ in videos), default=0)
        return fewest, max((self.sampler.frame_count(*video) for video in videos), default=0)

    def remarks(self, medium: Medium, info: MediaInfo) -> list[str]:
        """What the user should know of how a medium is sampled. Each completes "12 samples ..."."""
        rate, row = self.sampler.rate_of(medium), medium.sampling
        if rate.wanted(info) > rate.most == self.sampler.frame_rate.most and not (row.nframes or row.max_frames):
            return [f"with a video held to {rate.most} frames (--video-max-frames), spread over all of it"]
        return []

    def shrunk_to(self, medium: Medium, info: MediaInfo) -> Size | None:
        """The size of a video's frames, if the budget for all of them together made them smaller."""
        return self.sampler.shrunk_to(medium, info) if medium.kind == "video" else None

    def media_settings(self) -> list[object]:
        sampler = self.sampler
        parts = (sampler.frame_rate, sampler.image_format, sampler.video_format)
        return [[astuple(part) for part in parts], sampler.geometry]

    def pixel_format(self, video: bool) -> PixelFormat:
        return self.sampler.video_format if video else self.sampler.image_format

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        """As [n, 3, height, width], which towers of one picture a frame take."""
        if video is None and self.sampler.video_format != self.sampler.image_format:
            raise DHPError("this checkpoint normalises videos and images differently: pass video=frame.video")
        return self.pixel_format(bool(video)).normalize(pixels[:, 0]).to(dtype).permute(0, 3, 1, 2).contiguous()
