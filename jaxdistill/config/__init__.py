"""Config schemas, and their loading from YAML files and the command line."""

from jaxdistill.config.loading import load_config
from jaxdistill.config.schema import Config

__all__ = ["Config", "load_config"]
