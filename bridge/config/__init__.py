"""Reads and checks the config file, built from the settings that each part declares."""

from bridge.config.agent import Agent
from bridge.config.loading import ConfigError, builtin_config, load_config, parse_config
from bridge.config.tables import Config

__all__ = ["Agent", "Config", "ConfigError", "builtin_config", "load_config", "parse_config"]
