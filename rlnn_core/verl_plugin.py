"""What verl loads through its entry point. verl hides a plugin's error, so this one reports it."""

import logging
from importlib import import_module

try:
    import_module("rlnn_torch.integrations.verl")
except Exception as error:
    logging.getLogger("rlnn").warning("rlnn's functions are not registered in verl: %s", error)
    raise
