"""A process of vLLM: `python -m ... RUNS [PRELUDE]`. Its last line is a report on each of the named runs."""

import json
import logging
import os
import sys

from rope_kernels.integrations.engines import fallbacks
from rope_kernels.integrations.vllm import plugin
from tests.integrations.engines.counting import count_launches
from tests.integrations.engines.prebuilding import not_built, recording_ops
from tests.integrations.engines.vllm import engine, stand_ins

# isort: split
from vllm.compilation.counter import compilation_counter

_log = []


def report(model, prompt, count, forced=None, **arguments):
    plugin._modules.clear()  # as in a new process
    before, cache = compilation_counter.clone(), arguments.get("kv_cache_dtype", "auto")
    with engine.configured(model, **arguments) as config, count_launches() as ours, recording_ops() as ops:
        tokens, logits = engine.generate(config, prompt, count, forced)
    return {
        "tokens": tokens,
        "logits": logits.tolist() if forced else None,
        "ours": ours,
        "not_built": not_built(ops, model, "vllm", cache=cache) if os.path.isdir(model) else None,
        "theirs": stand_ins.launches.copy(),
        "passed_on": fallbacks.passed_on.copy(),
        "pieces": compilation_counter.num_piecewise_graphs_seen - before.num_piecewise_graphs_seen,
        "compiled": compilation_counter.num_aot_compiles - before.num_aot_compiles,
        "loaded": compilation_counter.num_aot_artifacts_loaded - before.num_aot_artifacts_loaded,
        "splitting_ops": config.compilation_config.splitting_ops,
        "installed": plugin.installed,
        "log": [record.getMessage() for record in _log],
    }


if __name__ == "__main__":
    for name in ("rope_kernels", "vllm.rope_kernels"):
        logging.getLogger(name).addFilter(_log.append)  # vLLM removes handlers when it configures its logging
    exec("".join(sys.argv[2:]))
    print("\n" + json.dumps({name: report(**run) for name, run in json.loads(sys.argv[1]).items()}))
