"""A process with verl's packages first on its path. It forks every job's ranks, and stores what they saw."""

import gc
import importlib
import json
import multiprocessing
import pickle
import sys
from pathlib import Path

from tests import ranks
from tests.hosts.verl import stand_ins

STOCK, OURS = "megatron", "megatron_dhp"
TP, PP, CP, EP = (
    f"megatron.{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)
VPP = "megatron.virtual_pipeline_model_parallel_size"
BUDGET, BY_PLAN = "megatron.dhp.max_tokens_per_rank", {"megatron.dhp.recompute": "auto"}
LORA = {"model.lora.rank": 4, "model.lora.alpha": 8, "model.lora.lora_A_init_method": "xavier"}
RECOMPUTE = {
    f"megatron.override_transformer_config.recompute_{name}": value
    for name, value in dict(granularity="full", method="uniform", num_layers=1).items()
}


def launches(text, vision, experts):
    return {
        "one": (1, {
            "stock text": ("all_roles", STOCK, text, {}),
            "stock vision": ("all_roles", STOCK, vision, {}, ["actor"]),
            "stock experts": ("all_roles", STOCK, experts, {}, ["actor"]),
            "stock adapters": ("all_roles", STOCK, text, LORA, ["actor"]),
            "transformers": ("transformers_vision", vision),
        }),
        "dp": (2, {
            "stock losses": ("every_loss", STOCK, text),
            "losses": ("every_loss", OURS, text),
            "mistakes": ("mistakes", text),
        }),
        "cp": (3, {
            "text cp3": ("all_roles", OURS, text, {CP: 3, **BY_PLAN, BUDGET: 16}),
            "vision cp3": ("all_roles", OURS, vision, {CP: 3, **RECOMPUTE, BUDGET: 80}, ["actor", "critic"]),
        }),
        "tp": (4, {
            "text tp2 cp2": ("all_roles", OURS, text, {TP: 2, CP: 2}, ["actor", "critic"]),
            "vision tp2 cp2": ("all_roles", OURS, vision, {TP: 2, CP: 2, **BY_PLAN, BUDGET: 72}, ["actor"]),
        }),
        "pp": (4, {
            "text pp2 cp2": ("all_roles", OURS, text, {PP: 2, CP: 2, VPP: 2}, ["actor"]),
        }),
        "ep": (2, {
            "experts ep2 cp2": ("all_roles", OURS, experts, {EP: 2, CP: 2}, ["actor"]),
            "bf16": ("in_bf16", vision, {CP: 2, BUDGET: 128}),
            "resumed": ("resumed", text, {CP: 2}),
            "adapters cp2": ("all_roles", OURS, text, {CP: 2, **LORA}, ["actor"]),
        }),
    }  # fmt: skip


def checkpoint(folder, family):
    from megatron_dhp.demo.tiny import write_tiny_model

    file = write_tiny_model(Path(folder, family), family, weights=True) / "config.json"
    config = json.loads(file.read_text())
    if "rope_parameters" in config:  # this Bridge lacks YaRN's defaults
        file.write_text(json.dumps(config | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}))
    return file.parent


def main(folder, *wanted):
    gc.disable()
    importlib.import_module("verl")
    on_import = sorted(name for name in sys.modules if name.startswith(("megatron.", "megatron_dhp.")))
    stand_ins.import_verl()
    from tests.hosts.verl import jobs

    models = [checkpoint(folder, name) for name in ("qwen3", "qwen3_vl", "qwen3_moe")]
    configs = {engine: jobs.OmegaConf.to_container(jobs.composed(engine)) for engine in (STOCK, OURS)}
    with jobs.initialize_config_module("verl.trainer.config", version_base=None):
        sft = jobs.compose("sft_trainer_engine", [f"engine={OURS}", "optim=megatron", "+engine.dhp.solver=paper"])
    sft = pickle.loads(pickle.dumps(jobs.omega_conf_to_dataclass(sft.engine)))
    seen = {"imported": on_import, "configs": configs, "sft config": (sft.strategy, sft.dhp_config().solver)}
    stand_ins.use_the_cpu()
    gc.freeze()  # or every rank would walk, and so copy, all that was imported
    gc.enable()
    ranks._CONTEXT = multiprocessing.get_context("fork")
    for name, (count, cases) in launches(*models).items():
        if name in wanted or not wanted:
            outcomes = ranks.launch(jobs.run, count, cases, timeout=120)
            errors = [outcome.error for outcome in outcomes if outcome.error]
            seen |= {case: errors[0] if errors else [each.value[case] for each in outcomes] for case in cases}
    Path(folder, "seen.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
