"""Each family's tower against transformers' whole model, and on the doubles of a Hopper GPU's kernels."""

import copy
import json

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.models import frame_attention
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.tower import Tuning
from megatron_dhp.registry import families
from megatron_dhp.runtime.kernels import select, select_kernel
from tests.finetune.reference import load_model, model_inputs
from tests.runtime import doubles

CPU = torch.device("cpu")
TOWERS = [name for name, family in families().items() if family.tower]


def cpu_kernel():
    return select_kernel(device=CPU, dtype=torch.float32, head_dim=16)


def tower_of(folder, **vision):
    description = ModelDescription.load(folder)
    description.config.vision_config.update(vision)
    torch.manual_seed(0)
    return description.tower(description.config, description.encoder, load_processor(folder).normalize)


def noise_for(tower):
    """Five frames, in three sizes if the tower takes several."""
    frames = [(count, tower.typical_frame(patches)) for count, patches in ((2, 100), (1, 8), (2, 144))]
    return [Pixels(torch.randint(256, (n, *frame.shape, 3), dtype=torch.uint8), frame.video) for n, frame in frames]


def gradients(tower, features):
    weights = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    found = torch.autograd.grad((features.float() * weights).sum(), list(tower.parameters()))
    return torch.cat([gradient.float().flatten() for gradient in found])


@pytest.mark.parametrize("model_type", TOWERS)
def test_features_and_gradients_equal_those_of_transformers(model_type, checkpoint, tmp_path):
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
    model, tower, seen = load_model(folder), tower_of(folder), {}

    model.get_decoder().register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    inputs = model_inputs(corpus, 0, model.config)
    model(**inputs)
    embedded = seen["inputs_embeds"][inputs["input_ids"] == model.config.image_token_id]
    expected = torch.stack([embedded, *seen.get("deepstack_visual_embeds", ())], dim=1)

    tower.load_state_dict({name: model.model.get_parameter(name) for name in tower.state_dict()})
    frames = corpus.sample(0).frames
    pixels = [Pixels(torch.from_numpy(frame)[None], False) for frame in corpus.decode(0, range(len(frames)))]
    features = tower.encode(pixels, cpu_kernel())
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-6)
    theirs = torch.nn.ParameterList(model.model.get_parameter(name) for name, _ in tower.named_parameters())
    torch.testing.assert_close(gradients(tower, features), gradients(theirs, expected), rtol=1e-3, atol=1e-4)

    typical = tower.typical_frame(frames[0].patches)
    blank = Pixels(torch.zeros(1, *typical.shape, 3, dtype=torch.uint8), typical.video)
    tokens = len(tower.encode([blank], cpu_kernel()))
    assert tokens == typical.tokens == typical.patches // tower.dimensions.patches_per_token


class AttentionCalls(TorchDispatchMode):
    """Notes each of torch's attention operators that runs, and whether torch might have chosen cuDNN for it."""

    def __init__(self):
        super().__init__()
        self.names, self.cudnn_allowed = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "attention" in operator.__name__ or "softmax" in operator.__name__:
            self.names.append(operator.__name__.partition(".")[0])
            self.cudnn_allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def hopper(monkeypatch):
    """Makes the CUDA kernels the only ones of the CPU, with Transformer Engine and both kinds of cuDNN among them."""

    def forget():
        select._select.cache_clear()
        frame_attention.frame_kernel.cache_clear()

    was = {kind: kind.device_type for kind in select.FASTEST_FIRST}

    def install():
        forget()
        doubles.install(monkeypatch, doubles.te_modules(recent=True, cudnn=(9, 25, 0)), capability=(9, 0))
        for kind, device_type in was.items():
            monkeypatch.setattr(kind, "device_type", "cpu" if device_type == "cuda" else "elsewhere")

    yield install
    forget()


@pytest.mark.parametrize(
    ("model_type", "decoder_kernel", "hidden"),
    [
        ("qwen3_vl", "te", 32),
        ("qwen3_vl", "torch-cudnn", 24),
        ("qwen2_5_vl", "te", 32),
        ("internvl", "te", 24),
        ("smolvlm", "torch-cudnn", 32),
    ],
)
def test_on_hopper_a_layer_makes_one_call_and_none_to_cudnn(model_type, decoder_kernel, hidden, checkpoint, hopper):
    """Also when it is recomputed, and at a head size of 12, which no fused kernel takes."""
    exact = tower_of(checkpoint(model_type, False), hidden_size=hidden).bfloat16().float()
    tower, pixels = tower_of(checkpoint(model_type, False), hidden_size=hidden).bfloat16(), noise_for(exact)
    expected = gradients(exact, exact.encode(pixels, cpu_kernel()))
    hopper()
    kernel = select_kernel(decoder_kernel, device=CPU, dtype=torch.bfloat16, head_dim=16)
    tower.tune(Tuning(recompute_encoder=True))
    tower.encode(pixels[:1], kernel)  # the kernel's trial
    with AttentionCalls() as calls:
        features = tower.encode(pixels, kernel)
        tower.encode(pixels[1:], kernel)  # as under pipelining, another micro-batch comes before the backward pass
        found = gradients(tower, features)
    layers = len(tower.blocks())
    assert sorted(calls.names) == ["_flash_attention_backward"] * layers + ["_flash_attention_forward"] * 3 * layers
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_named_kernel_also_serves_the_tower(checkpoint, hopper):
    tower = tower_of(checkpoint("qwen3_vl", False)).bfloat16()
    hopper()
    kernel = select_kernel("torch-efficient", device=CPU, dtype=torch.bfloat16, head_dim=16)
    with AttentionCalls() as calls:
        tower.encode(noise_for(tower), kernel)
    assert set(calls.names) == {"_scaled_dot_product_efficient_attention"}


def test_attention_dropout_is_kept_and_stays_off_cudnn(checkpoint):
    tower = tower_of(checkpoint("internvl", False), attention_dropout=0.5).train()
    pixels, plain = noise_for(tower), copy.deepcopy(tower)
    torch.manual_seed(1)
    expected = plain(pixels)
    tower.tune(Tuning(recompute_encoder=True))
    tower.encode(pixels, cpu_kernel())
    torch.manual_seed(1)
    with AttentionCalls() as calls:
        features = tower.encode(pixels, cpu_kernel())
    torch.testing.assert_close(gradients(tower, features), gradients(plain, expected))
    assert calls.cudnn_allowed == {False}
