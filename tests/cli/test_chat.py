"""`chat`, against transformers' own processor and `generate`."""

from dataclasses import replace

import pytest
import torch

from megatron_dhp.cli import main
from megatron_dhp.data.escapes import printable
from megatron_dhp.data.processors import load_processor
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.models.origin import Origin
from megatron_dhp.tools.chat import Answerer, question_of
from tests.data.helpers import chat, corpus_of, write_image, write_manifest, write_video
from tests.data.reference import Reference
from tests.families.test_qwen2_5_vl import exact_times
from tests.finetune.reference import load_model
from tests.models.test_adapter import save_run

TOKENS = 6


def generated(model, tokenizer, inputs):
    tokens = model.eval().generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.backend_tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", pytest.param("qwen2_5_vl", marks=exact_times), "qwen3_5", "internvl", "idefics3"]
)
def test_each_step_has_the_logits_of_generate(family, tmp_path):
    folder = write_tiny_model(tmp_path / "model", family, weights=True)
    write_image(tmp_path / "a.png", 64, 96), write_video(tmp_path / "clip.mp4", 40)
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "What?"}]
    parts[:0] = [{"type": "video", "video": "clip.mp4"}] * family.startswith("qwen")
    record = chat([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Hello"}], parts, "A grid.")
    corpus = corpus_of(tmp_path, [record], load_processor(folder))
    question, answerer, ours = question_of(corpus, 0), Answerer(str(folder), None), []
    answerer._model.lm_head.register_forward_hook(lambda _, __, logits: ours.append(logits[:, -1]))
    answerer.answer(corpus, 0, question, TOKENS)

    reference = Reference(folder)
    template = reference.processor.apply_chat_template
    reference.processor.apply_chat_template = lambda *turns, **flags: template(
        *turns, add_generation_prompt=True, **flags
    )
    options = {"do_sample_frames": True, "fps": 2} if family == "qwen2_5_vl" else {}
    inputs = reference.inputs(record["messages"][:-1], tmp_path, **options)
    flags = {"do_sample": False, "max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    theirs = load_model(folder).eval().generate(**inputs, **flags).logits
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), rtol=0, atol=1e-4)
    assert question.reference.endswith("A grid.")


def test_the_command_with_a_model_and_with_an_adapter(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    folder = str(write_tiny_model(tmp_path / "model", "qwen3", weights=True))
    tokenizer, model = load_processor(folder).tokenizer, load_model(folder)
    inputs = tokenizer.apply_chat_template(chat("Sky?")["messages"], add_generation_prompt=True, return_tensors="pt")
    answers = {folder: generated(model, tokenizer, inputs)}
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    answers[str(tmp_path / "adapter")] = generated(adapted, tokenizer, inputs)
    assert len(set(answers.values())) == 2

    manifest = write_manifest(tmp_path, [{"text": "One two three four"}, chat("Sky?", "Blue.\nOr \x1b grey.")])
    for source, answer in answers.items():
        assert main(["chat", source, str(manifest), "--max-new-tokens", str(TOKENS)]) == 0
        out = capsys.readouterr().out
        assert "reference: Blue.\n           Or \\x1b grey.\n" in out and "four\n" in out
        assert f"model:     {printable(answer).lstrip()} (cut at" in out and "0 of 2 answer(s)" in out


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_export_and_its_adapter_see_media_as_in_training(tmp_path, capsys, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    base = write_tiny_model(tmp_path / "model", "qwen3_vl", weights=True)
    saved = save_run(base, tmp_path / "saved", train_encoder=True)
    replace(Origin.load(saved), sampling={"image_max_pixels": 4096, "video_fps": 0.5}).save(saved)
    write_manifest(tmp_path, [chat("<image>What?", "A grid.", image=write_image(tmp_path / "a.png", 128, 128).name)])

    def printed(model, *flags):
        capsys.readouterr()
        assert main(["chat", model, "train.jsonl", "--max-new-tokens", str(TOKENS), *flags]) == 0
        return capsys.readouterr().out

    assert main(["export", "saved", "--output", "tuned"]) == 0
    assert main(["export", "saved", "--output", "adapter", "--adapter"]) == 0
    merged = printed("tuned")
    assert merged.startswith("as in training: --video-fps 0.5 --image-max-pixels 4096\n") and " x 4)" in merged
    assert printed("adapter", "--hf-model", "model") == merged
    assert " x 16)" in printed("tuned", "--image-max-pixels", "16384")


def test_what_is_no_model_is_refused(tmp_path, capsys):
    manifest = str(write_manifest(tmp_path, [chat("Sky?", "Blue.")]))
    (tmp_path / "latest_checkpointed_iteration.txt").touch()
    bare = write_tiny_model(tmp_path / "bare", "qwen3")
    for source, message in ((tmp_path, "megatron-dhp export"), (bare, "cannot load")):
        assert main(["chat", str(source), manifest]) == 2
        assert message in capsys.readouterr().err
