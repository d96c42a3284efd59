"""Text-only decoders need nothing beyond the checkpoint's tokenizer and chat template."""

from megatron_dhp.data.processors.base import Processor


class TextProcessor(Processor):
    family = "text"
