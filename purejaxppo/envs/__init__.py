"""Environments: found by name, checked, and shown to the trainer as one `EnvSpec`.

Where to look:

- `protocol.py` lists everything that an environment may provide.
- `make.py` builds an environment, chooses its adapter and checks it with `check.py`.
- `spec.py` steps a batch of environments for the trainer. `teams.py` does so for several agents,
  and `host.py` for Gymnasium, whose Python objects `live.py` keeps.
- The adapters are `native.py` for the gymnax 1.x interface, `old_gymnax.py` for code written for
  gymnax 0.x, and one module in `suites/` for each other library.
"""

from purejaxppo.envs.make import env_of, make_env
from purejaxppo.envs.spec import EnvSpec
