"""Each family's tower against transformers' whole model, in one process."""

import json

import pytest
import torch
from PIL import Image

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.registry import families
from tests.training.reference import load_model, model_inputs


@pytest.mark.parametrize("model_type", [name for name, family in families().items() if family.tower])
def test_features_equal_those_of_transformers(model_type, checkpoint, tmp_path):
    torch.manual_seed(0)
    names = ["wide.png", "tall.png"]
    for name, size in zip(names, [(32, 352), (200, 130)], strict=True):
        Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()).save(tmp_path / name)
    turns = [{"role": "user", "content": "<image><image>?"}, {"role": "assistant", "content": "Noise."}]
    (tmp_path / "train.jsonl").write_text(json.dumps({"images": names, "messages": turns}))
    folder = checkpoint(model_type, False)
    corpus = open_corpus(
        [(None, str(tmp_path / "train.jsonl"))], load_processor(folder), DataSettings(), progress=False
    )
    model, description, seen = load_model(folder), ModelDescription.load(folder), {}

    model.get_decoder().register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    inputs = model_inputs(corpus, 0, model.config)
    model(**inputs)
    embedded = seen["inputs_embeds"][inputs["input_ids"] == model.config.image_token_id]
    expected = torch.stack([embedded, *seen.get("deepstack_visual_embeds", ())], dim=1)

    tower = description.tower(description.config, description.encoder, corpus.processor.normalize)
    tower.load_state_dict({name: model.model.get_parameter(name) for name in tower.state_dict()})
    frames = corpus.sample(0).frames
    pixels = [Pixels(torch.from_numpy(frame)[None], False) for frame in corpus.decode(0, range(len(frames)))]
    torch.testing.assert_close(tower(pixels), expected, rtol=1e-4, atol=1e-6)

    typical = tower.typical_frame(frames[0].patches)
    features = tower([Pixels(torch.zeros(1, *typical.shape, 3, dtype=torch.uint8), typical.video)])
    assert len(features) == typical.tokens == typical.patches // description.encoder.patches_per_token
