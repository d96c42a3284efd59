"""What `install()` changes, and that nothing else does."""

import sys
from types import ModuleType

import pytest

from tests import ranks


def _install_and_uninstall():
    import argparse

    from megatron.core.transformer import TransformerConfig
    from megatron.training import arguments, training

    import megatron_dhp

    def has_flag():
        return "--dhp" in arguments.add_megatron_arguments(argparse.ArgumentParser())._option_string_actions

    def config(**options):
        return TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2, context_parallel_size=4, **options)

    before = dict(vars(training))
    assert not has_flag() and not any(hasattr(value, "dhp_hook") for value in before.values() if callable(value))
    megatron_dhp.install()
    hooked = training.get_forward_backward_func
    megatron_dhp.install()
    assert has_flag() and training.get_forward_backward_func is hooked
    assert hooked(pp_size=1) is before["get_forward_backward_func"](pp_size=1), "without --dhp the schedule changed"
    for kind in ("a2a+p2p", ["p2p", "a2a+p2p"]):
        with pytest.raises(megatron_dhp.DHPError, match="hierarchical-context-parallel-sizes"):
            config(cp_comm_type=kind)
    config(cp_comm_type="a2a+p2p", hierarchical_context_parallel_sizes=[2, 2])
    megatron_dhp.uninstall()
    assert not has_flag() and all(vars(training)[name] is value for name, value in before.items())


def test_install_is_explicit_repeatable_and_undone():
    ranks.run(_install_and_uninstall, 1)


def _under_mindspeed():
    """Like MindSpeed's adaptor, the stand-in replaces a function, and `repatch` starts again from stock."""
    from megatron.training import training

    import megatron_dhp
    from megatron_dhp.mcore import mindspeed
    from megatron_dhp.runtime import device

    device.accelerator = lambda: "npu"
    with pytest.raises(megatron_dhp.DHPError, match="Megatron was imported before MindSpeed"):
        mindspeed.activate()
    stock, adaptor = training.get_forward_backward_func, ModuleType(mindspeed.ADAPTOR)

    def repatch(options):
        assert getattr(training.get_forward_backward_func, "dhp_hook", None) is None
        training.get_forward_backward_func = lambda **kwargs: (options, stock(**kwargs))

    adaptor.repatch = repatch
    sys.modules[mindspeed.ADAPTOR] = adaptor
    repatch("first")
    megatron_dhp.install()
    for options in ("second", "third"):
        adaptor.repatch(options)
        assert training.get_forward_backward_func.dhp_hook
        assert training.get_forward_backward_func(pp_size=1)[0] == options


def test_hooks_return_on_top_after_mindspeeds_repatch():
    ranks.run(_under_mindspeed, 1)
