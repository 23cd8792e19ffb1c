"""What `ctxmem connect lmcache` prints."""

import json

from tests.engines.inside import ctxmem_json
from tests.support import WAIT_SECONDS

WEIGHTS = "org/model"
# A busy machine must not turn a hit into a miss.
_PATIENT = {"timeout": WAIT_SECONDS}


def _naming(options):
    """No engine has loaded the model, so its weights need a name."""
    return options or ("--weights-id", WEIGHTS)


def remote_variables(address, *options, **settings):
    env = ctxmem_json("connect", "lmcache", "--node", address, *_naming(options))["env"]
    more = {f"remote_storage_plugin.ctxmem.{k}": v for k, v in (_PATIENT | settings).items()}
    extra = json.dumps(json.loads(env["LMCACHE_EXTRA_CONFIG"]) | more)
    # Without a local cache, every hit comes from the node.
    local = {"LMCACHE_LOCAL_CPU": "false", "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.03"}
    return env | local | {"LMCACHE_EXTRA_CONFIG": extra}


def l2_flags(address, *options, **settings):
    flag, text = ctxmem_json("connect", "lmcache", "--l2", "--node", address, *_naming(options))[
        "args"
    ]
    adapter = json.loads(text)
    adapter["adapter_params"] |= _PATIENT | settings
    return [flag, json.dumps(adapter)]
