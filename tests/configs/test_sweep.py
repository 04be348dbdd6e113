"""Both ops against the model code of every type in the installed transformers.

A silently wrong op always fails. Any other outcome must be the listed one up to `VERIFIED`, and is a warning in a
later release, which may add types and keys. `pytest tests/configs/test_sweep.py -s` prints the counts.
"""

import collections
import functools
import warnings

import pytest
import transformers

from rope_kernels.configs.families import find_family
from rope_kernels.configs.family import Norm
from tests.configs.defaults import default_config, levels
from tests.configs.judge import OPS, Verdict, judge
from tests.configs.release import INSTALLED, VERIFIED, require_up_to_verified

MODEL_TYPES = sorted(transformers.CONFIG_MAPPING.keys())

# Outcomes other than "right", by the type of the text model.
NOT_JUDGED = {
    "gemma4_assistant": "its default config fails its own validation",
    "gemma4_unified_assistant": "it has no K of its own",
    "t5_gemma_module": "no model class takes this config",
    "t5gemma2_decoder": "it needs an encoder's output",
}
NOT_JUDGED_BEFORE_VERIFIED = {"deepseek_ocr2_encoder": "no model class takes this config"}
REFUSED = {
    "ernie4_5_vl_moe_text": "neither chunked nor interleaved",
    "hunyuan_vl_text": "neither chunked nor interleaved",
    "mistral_large4_text": "learns its frequencies",
}
WARNED = {"neomme": "two axes", "smollm3": "only some layers"}
# transformers changed their rotation after 5.17, and the families follow the later one.
CHANGED = {"cohere_compass_text", "hy_v4"}


@functools.cache
def verdicts_of(model_type):
    """Return the text model's config, and a verdict for each op."""
    try:
        config = default_config(model_type)
    except Exception as error:  # Some types have no default config, and each fails in its own way.
        return None, dict.fromkeys(OPS, Verdict("not judged", repr(error)))
    return levels(config)[-1], {name: judge(config, name) for name in OPS}


def expected_verdict(model_type, text, op_name):
    """Return the outcomes that the type may have, and words that must be in the detail."""
    if text is None:
        return {"not judged"} if INSTALLED < VERIFIED or model_type in NOT_JUDGED else set(), ""
    family = find_family(text.model_type)
    if family is None:
        return {"warned", "refused"}, ""
    if NOT_JUDGED.keys() & {model_type, text.model_type}:
        return {"not judged"}, ""
    if INSTALLED < VERIFIED and model_type in NOT_JUDGED_BEFORE_VERIFIED:
        return {"right", "not judged"}, ""
    for outcome, listed in (("refused", REFUSED), ("warned", WARNED)):
        if text.model_type in listed:
            return {outcome}, listed[text.model_type]
    if not family.has_rope:
        return {"refused"}, "no RoPE"
    if op_name == "fused" and family.norm is Norm.UNSUPPORTED and getattr(text, family.norm_switch or "", True):
        return {"refused"}, "does not normalize"
    return {"right"}, ""


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_op_is_silently_wrong(model_type):
    text, verdicts = verdicts_of(model_type)
    if INSTALLED < VERIFIED and text is not None and text.model_type in CHANGED:
        pytest.skip(f"transformers {transformers.__version__} has an earlier rotation for it")
    for op_name, verdict in verdicts.items():
        assert verdict.outcome != "wrong", f"{op_name}: {verdict.detail}"
        outcomes, words = expected_verdict(model_type, text, op_name)
        is_expected = verdict.outcome in outcomes and words in verdict.detail
        require_up_to_verified(is_expected, f"{model_type}, {op_name}: {verdict}")
        if verdict.outcome == "warned" and INSTALLED > VERIFIED:
            warnings.warn(verdict.detail, stacklevel=1)


@pytest.mark.parametrize("op_name", OPS)
def test_the_sweep_judges_nearly_every_op_that_is_built(op_name):
    counts = collections.Counter(verdicts_of(model_type)[1][op_name].outcome for model_type in MODEL_TYPES)
    print(f"transformers {transformers.__version__}, {op_name}: {dict(counts)}")
    assert counts["right"] > 5 * (counts["not judged"] + counts["warned"])
