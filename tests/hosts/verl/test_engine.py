"""DHP's engine in verl's own workers, against verl's Megatron engine and transformers."""

import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests import ranks

SITE = os.environ.get("MEGATRON_DHP_VERL_SITE")
pytestmark = pytest.mark.skipif(not SITE, reason="verl is not installed: see tests/hosts/verl/requirements.txt")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By case, what each rank returned."""
    ranks.skip_training_if_quick()
    folder, path = tmp_path_factory.mktemp("verl"), [os.path.abspath(SITE), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    command = [sys.executable, "-m", "tests.hosts.verl.host", folder]
    subprocess.run(command, env=environment, cwd=os.path.dirname(ranks.__file__) + "/..", check=True, timeout=1800)
    return pickle.loads((folder / "seen.pickle").read_bytes())


def of_ranks(seen, case):
    assert not isinstance(seen[case], str), seen[case]
    return seen[case]


def reported(seen, case):
    """The one rank of a single replica that has outputs."""
    (found,) = filter(None, of_ranks(seen, case))
    return found


def assert_alike(found, expected, place=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), place
        for key in expected:
            assert_alike(found[key], expected[key], f"{place}/{key}")
    else:
        flat = [np.concatenate(each) if isinstance(each, list) else each for each in (found, expected)]
        np.testing.assert_allclose(*flat, rtol=1e-4, atol=2e-5, equal_nan=False, err_msg=place)


def test_importing_verl_loads_only_the_entry_point(seen):
    assert "megatron_dhp.hosts.verl.plugin" in seen["imported"]
    assert not [name for name in seen["imported"] if name.startswith(("megatron.", "megatron_dhp.api"))]


def test_the_choice_changes_only_the_engines_configs(seen):
    stock, ours = seen["configs"]["megatron"], seen["configs"]["megatron_dhp"]
    for role in (ours["actor_rollout_ref"]["actor"], ours["actor_rollout_ref"]["ref"], ours["critic"]):
        assert role["megatron"].pop("dhp") == {}
        assert role["megatron"]["_target_"].endswith("DHPEngineConfig")
        role["megatron"]["_target_"] = "verl.workers.config.McoreEngineConfig"
    assert ours == stock
    assert seen["sft config"] == ("megatron_dhp", "paper")


def test_every_loss_gives_the_stock_engines_outputs_metrics_and_gradients(seen):
    for found, expected in zip(of_ranks(seen, "losses"), of_ranks(seen, "stock losses"), strict=True):
        assert_alike(found, expected)
    norms = [step["grad_norm"] for step in found.values() if isinstance(step, dict) and "grad_norm" in step]
    assert len(norms) > 20 and min(norms) > 1e-3


@pytest.mark.parametrize(
    "case",
    ["text cp3", "text tp2 cp2", "text pp2 cp2", "vision cp3", "vision tp2 cp2", "experts ep2 cp2", "adapters cp2"],
)
def test_any_layout_gives_what_the_stock_engine_does_on_one_rank(seen, case):
    found, expected = reported(seen, case), reported(seen, f"stock {case.split()[0]}")
    shared = found.keys() & expected.keys()
    assert {"actor scores", "actor step", "actor step of one sample", "weights for rollouts"} <= shared
    assert_alike({key: found[key] for key in shared}, {key: expected[key] for key in shared})


def test_rollouts_share_their_prompt_on_groups_of_several_ranks(seen):
    for case, role in itertools.product(("text cp3", "vision cp3"), ("actor", "critic")):
        plan = reported(seen, case)[f"{role} plan"]
        assert plan["dhp/saved-tokens"] > 0 and plan["dhp/largest-group"] > 1


def test_training_goes_on_from_verls_checkpoint(seen):
    straight, resumed = of_ranks(seen, "resumed")[0]
    assert_alike(resumed, straight)


def test_bf16_stays_near_fp32(seen):
    found, expected = reported(seen, "bf16"), reported(seen, "transformers")
    for name, values in {**found["actor scores"], **found["critic scores"]}.items():
        np.testing.assert_allclose(np.concatenate(values), np.concatenate(expected[name]), atol=0.1, err_msg=name)
    assert found["sft"]["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)


def test_a_vision_actor_and_critic_give_what_transformers_does(seen):
    found, expected = reported(seen, "vision cp3"), reported(seen, "transformers")
    assert_alike({**found["actor scores"], **found["critic scores"], "grad_norm": found["sft"]["grad_norm"]}, expected)
    assert found["critic step"]["grad_norm"] > 0 and found["critic scores after"] != found["critic scores"]


def test_what_cannot_be_honoured_is_refused_by_name_on_every_rank(seen):
    for messages in of_ranks(seen, "mistakes"):
        assert {name: message for name, message in messages.items() if name not in (message or "")} == {}
