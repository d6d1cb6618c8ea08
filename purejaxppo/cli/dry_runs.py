"""`--dry-run`: every check, and JSON on standard output."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from purejaxppo.config import Config
from purejaxppo.config.records import to_record
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.store.agents import with_canonical_name
from purejaxppo.runs.store.starts import first_policies
from purejaxppo.runs.sweeps.execution import group_settings
from purejaxppo.runs.sweeps.plan import make_plan
from purejaxppo.runs.sweeps.sweeping import sweep
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.programs import Programs
from purejaxppo.scaling.sharding import ShardedTrainer


def print_config(config: Config, options: dict[str, Any]) -> None:
    chosen = choose_devices(options.get("devices"), options.get("devices_per_agent"))
    with redirect_stdout(sys.stderr):  # a user's own code may print
        config = with_canonical_name(config)
        # The kernel is built only if the run would fail without it.
        trainer = ShardedTrainer(
            config.replace(kernel=config.kernel.replace("auto", "xla")), chosen
        )
        check_memory(Programs(trainer, options.get("seeds", 1)))
        if source := options.get("init_from"):
            first_policies(source, trainer._trainer, 1)
    print(json.dumps(to_record(config), indent=2))


def print_plan(config: Config, options: dict[str, Any]) -> None:
    options = (sweep.__kwdefaults__ or {}) | options
    chosen = choose_devices(options["devices"], options["devices_per_agent"])
    with redirect_stdout(sys.stderr):
        plan = make_plan(config, **options)
        programs = len(group_settings(plan.config, plan.settings, chosen))
    print(json.dumps({**plan.record(), "programs": programs}, indent=2))
