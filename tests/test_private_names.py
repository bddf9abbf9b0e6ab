"""The library names that the kit relies on and that no one has promised to keep."""

import inspect

import pytest

pytestmark = pytest.mark.either_trainer


def test_the_trainer_still_has_what_the_kit_overrides_and_reads(trained):
    import transformers
    import trl

    methods = {
        name: getattr(trl.GRPOTrainer, name) for name in dir(trl.GRPOTrainer) if "loss" in name or "logps" in name
    }
    parameters = list(inspect.signature(methods["_get_per_token_logps_and_entropies"]).parameters)
    assert parameters[:5] == ["self", "model", "input_ids", "attention_mask", "logits_to_keep"]
    source = inspect.getsource(inspect.getmodule(trl.GRPOTrainer))
    for name in (
        "current_gradient_accumulation_steps",
        "old_per_token_logps",
        "ref_per_token_logps",
        "num_items_in_batch",
    ):
        assert name in source
    assert '"clip_ratio/region_mean"' in source and "self._metrics" in source
    assert "_globalstep_last_logged" in inspect.getsource(transformers.Trainer._maybe_log_save_evaluate)


def test_the_mirror_table_is_the_one_that_unsloth_uses():
    from kit.backends.unsloth_tables import mirror

    assert mirror("microsoft/phi-4", 4) == "unsloth/phi-4-unsloth-bnb-4bit"
    assert mirror("unsloth/phi-4-unsloth-bnb-4bit", 16) == "unsloth/phi-4"
    assert mirror("unsloth/phi-4-bnb-4bit", 4) == "unsloth/phi-4-bnb-4bit"
    assert mirror("someone/else", 4) == "someone/else"
