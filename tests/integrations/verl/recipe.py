import hydra

from tests.helpers import ROOT


def compose(*overrides, name="paper"):
    """Our recipe or verl's own defaults, as `python -m verl.trainer.main_ppo` would compose them."""
    start = hydra.initialize_config_dir if name == "paper" else hydra.initialize_config_module
    with start(str(ROOT / "recipes/verl") if name == "paper" else "verl.trainer.config", version_base=None):
        return hydra.compose(name, list(overrides))
